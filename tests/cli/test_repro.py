import json
import shlex
import shutil
from pathlib import Path

import pytest

from enginegate.plan.settings import Settings
from enginegate.tools.repro.minimize import minimize

SUITE = """
    smoke:
      - {model: tiny, dtype: float16, beams: 2, attention: eager, prefill_chunk: 64}
      - {model: tiny, dtype: float16}
"""
TESTS = "def test_it(settings): assert not (settings.beams > 1 and settings.prefill_chunk)"
RED = "demo-tiny-float16-attention_eager-beams2-prefill_chunk64"


@pytest.fixture
def report(cli, suites):
    assert cli("run", "--suites", suites(SUITE, TESTS), "--out", "ci job").returncode == 1
    return Path("ci job")


def edit(report, change):
    summary = json.loads((report / "summary.json").read_text())
    change(summary)
    (report / "summary.json").write_text(json.dumps(summary))


def repeating(command):
    return lambda summary: [case.update(repeat=command) for case in summary["cases"]]


def test_the_case_fails_again_and_the_differences_are_listed(cli, report):
    edit(report, lambda summary: summary["runs"][0].update(driver="580.65", python="3.12.99"))
    done = cli("repro", report, RED)
    assert done.returncode == 1
    rows = [line.split() for line in done.stdout.splitlines()]
    assert ["driver", "580.65", "none"] in rows
    assert [row[0] for row in rows if "3.12.99" in row or "numpy" in row] == ["Python"]
    assert [case["case"] for case in json.loads(Path("reports/repro/summary.json").read_text())["cases"]] == [RED]


def test_minimize_names_the_axes_that_matter_and_a_command_that_shows_it(cli, report):
    done = cli("repro", report / "junit.xml", f"test_it[{RED}]", "--minimize")
    assert done.returncode == 1
    assert "The smallest change from float16 that still fails: beams=2, prefill_chunk=64." in done.stdout
    smallest = shlex.split(done.stdout.rpartition("Repeat with: ")[2])[1:]
    assert "failed  test_it[demo-tiny-float16-beams2-prefill_chunk64]" in cli(*smallest).stdout
    assert cli(*smallest, "--with", "beams=1").returncode == 0


def test_an_axis_that_another_holds_in_place_is_tried_again():
    def trial(settings, max_prompt):
        return None if settings.ep > settings.tp else settings.quant is not None and (max_prompt or 999) > 256

    found = minimize(Settings(tp=2, ep=2, quant="fp8"), Settings(), 1040, trial)
    assert (found.axes, found.untried, found.max_prompt) == (("quant",), (), 257)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("touch marker", "has no `run` or `check` command"),
        ("enginegate check org/model --trust-remote-code", "add --trust-remote-code"),
        ("enginegate check org/model --backend openai --url http://127.0.0.1:1", "Name the one to check with --url"),
        ("enginegate run native --source . --set python=other", "Read this, then run it"),
    ],
)
def test_a_report_cannot_choose_what_runs(cli, report, command, message):
    edit(report, repeating(command))
    done = cli("repro", report, RED)
    assert (done.returncode, message in done.stderr) == (2, True)


def test_bad_input_is_named(cli, report, suites):
    assert f"Did you mean '{RED}'?" in cli("repro", report, RED[:-1]).stderr
    assert "No such file" in cli("repro", "nowhere", RED).stderr
    assert "--with beam" in cli("repro", report, RED, "--with", "beam=2").stderr
    assert "holds the report" in cli("repro", report, RED, "--out", report).stderr
    assert "no Dockerfile here" in cli("repro", report, RED, "--container").stderr
    suites("smoke: [{model: tiny}]", TESTS)
    assert f"do not plan {RED}" in cli("repro", report, RED).stderr


def test_the_container_gets_a_command_that_works_from_the_mounted_folder(cli, report, tmp_path, monkeypatch):
    edit(report, lambda summary: summary["runs"][0].update(image="team/gate:7"))
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/docker").symlink_to(shutil.which("true"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    (tmp_path / "Dockerfile").touch()
    command = ("repro", report, RED, "--suites", "my suites", "--container", "--dry-run")
    assert "team/gate:7, which suites/ci.yaml does not name" in cli(*command).stderr
    Path("my suites/ci.yaml").write_text("cpu: {image: 'team/gate:7'}")
    build, words = map(shlex.split, cli(*command).stdout.splitlines())
    assert "--build-arg=BASE=team/gate:7" in build
    shutil.rmtree(report)
    assert cli(*words[words.index("repro") :]).returncode == 1


@pytest.mark.integration
@pytest.mark.slow
def test_minimize_finds_where_a_wrong_attention_window_begins(cli, open_case, edited):
    right = edited(open_case("phi3").artifacts.source, sliding_window=None)
    wrong = edited(right, sliding_window=100)
    command = f"enginegate check {shlex.quote(str(wrong))} --reference {shlex.quote(str(right))} --tier smoke --beams 2"
    case = {"suite": "check", "name": "any", "outcome": "failed", "repeat": command}
    case["case"] = f"{wrong.name.replace(' ', '_')}-float32-beams2"
    Path("summary.json").write_text(json.dumps({"schema": 1, "cases": [case]}))
    done = cli("repro", "summary.json", case["case"], "-k", "long_prompts", "--minimize")
    length = int(done.stdout.partition("that still fails: a prompt of ")[2].split()[0])
    assert 100 - 12 < length <= 101, done.stdout  # the probe decodes 12 tokens


SEVERAL = """
    SEEN = []
    def test_first(case): SEEN.append(case)
    def test_alone(case): assert not case
    def test_after_first(case): assert not SEEN
    def test_last(case): assert case
"""
PLAIN = "demo-tiny-float32"


def reproduced():
    cases = json.loads(Path("reports/repro/summary.json").read_text())["cases"]
    return {case["name"].partition("[")[0]: case for case in cases}


@pytest.mark.parametrize(
    ("keyword", "name", "expected"),
    [
        ("alone", PLAIN, "test_alone"),
        ("alone or last", PLAIN, "test_alone test_last"),
        ("", f"test_alone[{PLAIN}]", "test_alone"),
        ("", f"test_after_first[{PLAIN}]", "test_first test_alone test_after_first"),
        ("", PLAIN, "test_first test_alone test_after_first test_last"),
    ],
)
def test_no_more_checks_run_than_the_report_and_the_name_call_for(cli, suites, keyword, name, expected):
    cli("run", "--suites", suites("smoke: [{model: tiny}]", SEVERAL), "-k", keyword)
    assert cli("repro", "reports/junit.xml", name).returncode == 1
    assert list(reproduced()) == expected.split()


def test_its_own_repeat_command_runs_one_check_and_no_search(cli, suites):
    cli("run", "--suites", suites("smoke: [{model: tiny}]", SEVERAL))
    cli("repro", "reports", PLAIN, "--minimize", "--with", "beams=2", "--max-prompt", "9", "--share-gpu")
    failed = reproduced()["test_alone"]
    done = cli(*shlex.split(failed["repeat"])[1:])
    assert "Minimizing" not in done.stdout
    assert [(case["name"], case["repeat"]) for case in reproduced().values()] == [(failed["name"], failed["repeat"])]


def test_a_job_that_required_gpus_can_be_reproduced_without_any(cli, report):
    edit(report, repeating("enginegate run demo --suites 'my suites' --require gpu"))
    assert cli("repro", report, RED).returncode == 1
