"""Release 3931daf's promises. These tests stay for good: mend the product, and never the recorded files."""

import json
import pkgutil
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from enginegate.cli.arguments import build_parser

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
RELEASE = HERE / "3931daf"
PROMISED = json.loads((RELEASE / "interface.json").read_text())
interface = runpy.run_path(str(HERE / "interface.py"))


def outcomes(folder):
    summary = json.loads(Path(folder, "summary.json").read_text())
    return {case["name"]: case["outcome"] for case in summary["cases"]}


def accepts_every_call(promised, present):
    """Whether a function with the `present` parameters takes every call that one with the `promised` ones took."""
    by_position = [one.rstrip("=") for one in promised if not one.startswith("*")]
    if [one.rstrip("=") for one in present[: len(by_position)]] != by_position:
        return False
    required_then, required_now = ({one.strip("*") for one in side if "=" not in one} for side in (promised, present))
    names_then, names_now = ({one.strip("*=") for one in side} for side in (promised, present))
    return names_then <= names_now and required_now <= required_then


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's project, with all that the release stored in it, as the current folder."""
    shutil.copytree(HERE / "project", tmp_path, dirs_exist_ok=True)
    for name in ("report", "store", "repository"):
        shutil.copytree(RELEASE / name, tmp_path / name)
    for name in ("baselines.json", "durations.json"):
        shutil.copy(RELEASE / name, tmp_path / "suites")
    monkeypatch.setenv("ENGINEGATE_CACHE", str(tmp_path / "store"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=":")
    return tmp_path


def test_public_names_import_and_take_the_same_calls():
    broken = []
    for name, uses in PROMISED["names"].items():
        present = interface["describe"](pkgutil.resolve_name(name))
        for use, parameters in uses.items():
            if use not in present or not accepts_every_call(parameters, present[use]):
                broken.append(f"{name} {use}: {parameters} became {present.get(use)}")
    assert broken == []


def test_commands_keep_their_flags_defaults_and_choices():
    present = interface["commands"](build_parser())
    for command, flags in PROMISED["commands"].items():
        for flag, (default, count, *choices) in flags.items():
            assert present[command][flag][:2] == [default, count], f"{command} {flag}"
            assert set(choices) <= set(present[command][flag][2:]), f"{command} {flag}"


def test_sessions_and_make_targets_keep_their_names():
    listed = json.loads(subprocess.check_output([sys.executable, "-m", "nox", "--list", "--json"], cwd=ROOT))
    assert set(PROMISED["sessions"]) <= {session["session"] for session in listed}
    targets = "smoke docker-smoke test integration lines lint report drill pins fp8 lora multi_gpu native perf"
    subprocess.run(["make", "--dry-run", *targets.split()], cwd=ROOT, check=True, capture_output=True)


@pytest.mark.parametrize("flags", PROMISED["case ids"])
def test_its_suites_give_the_same_case_ids(cli, flags):
    done = cli("plan", "--json", "--suites", RELEASE / "suites", *flags.split())
    assert [row["id"] for row in json.loads(done.stdout)] == PROMISED["case ids"][flags]


def test_a_users_backend_suite_and_waivers_give_the_same_results(project, command):
    done = command("run", "demo", "--backend=echo", "--reuse")
    assert done.returncode == 1, done.stdout + done.stderr
    assert outcomes(project / "reports") == outcomes(RELEASE / "report")
    assert set(outcomes(project / "reports").values()) == {"passed", "failed", "skipped"}


def test_exit_codes(project, command):
    assert command("run", "demo", "--backend=echo", "-k", "test_answers").returncode == 0
    assert command("run", "no-such-suite", "--backend=echo").returncode == 2
    assert command("run", "demo", "--backend=echo", "-k", "test_never_run").returncode == 3


@pytest.mark.parametrize("read_from", ["junit.xml", "journal.jsonl"])
def test_its_report_and_its_journal_each_open_whole(project, cli, read_from):
    if read_from == "journal.jsonl":
        # A killed run leaves a junit.xml that has no end and none of the results.
        junit = project / "report" / "junit.xml"
        text = re.sub(r"(ended&quot;: )[0-9.]+", r"\1null", junit.read_text())
        junit.write_text(re.sub(r"(?s)<testcase .*</testcase>", "", text))
    assert cli("report", "report", "--out", "report").returncode == 1
    then, now = (json.loads((folder / "report" / "summary.json").read_text()) for folder in (RELEASE, project))
    read = {case["name"]: case for case in now["cases"]}
    assert len(then["cases"]) == 8
    for case in then["cases"]:
        assert read[case["name"]] == case | {"seconds": pytest.approx(case["seconds"], abs=0.001)}


def test_its_summary_can_be_compared_and_repeated(project, cli, command):
    assert cli("compare", "report/summary.json", "report").returncode == 0
    done = command("repro", "report", "demo-small-float32", "--dry-run")
    assert (done.returncode, "enginegate run demo" in done.stdout) == (0, True), done.stderr


def test_its_baselines_and_durations_open(project, cli):
    assert "perf-small-float32" in cli("baseline", "ls").stdout
    stored = json.loads((project / "suites" / "durations.json").read_text())
    assert cli("ci", "durations", "report").returncode == 0
    assert json.loads((project / "suites" / "durations.json").read_text()) == stored


def test_its_store_is_listed_verified_and_pruned(project, cli):
    entries = list((project / "store").glob("v1/words/*"))
    assert cli("cache", "ls").stdout.count("words") == len(entries) == 2
    assert list((project / "store").glob("v1/verdicts/*"))
    assert cli("cache", "verify").returncode == 0
    assert cli("cache", "prune", "--max-size", "0").returncode == 0
    assert not [path for path in (project / "store").glob("v1/*/*") if path.parent.name in ("words", "verdicts")]


def test_its_init_repository_plans_and_has_its_sessions(project, cli, monkeypatch):
    monkeypatch.chdir(project / "repository")
    models = Path("suites/models.yaml")
    models.write_text(models.read_text().replace("/project", str(project)))
    planned = {row["suite"] for row in json.loads(cli("plan", "--json", "--backend=torch").stdout)}
    listed = json.loads(subprocess.check_output([sys.executable, "-m", "nox", "--list", "--json"]))
    assert planned == {"single_gpu", "multi_gpu", "fp8", "quantization", "lora"}
    assert planned <= {session["session"] for session in listed}


@pytest.mark.parametrize("suites", ["suites", "repository/suites"])
def test_its_test_files_still_import(suites):
    files = list((RELEASE / suites).glob("*/test_*.py"))
    assert len(files) >= 5
    program = "import runpy, sys; [runpy.run_path(file) for file in sys.argv[1:]]"
    subprocess.run([sys.executable, "-c", program, *files], check=True)


@pytest.mark.integration
def test_its_bundled_suite_passes_on_a_real_engine(command):
    done = command("run", "lora", "--suites", RELEASE / "suites", "--backend=torch")
    assert done.returncode == 0, done.stdout
