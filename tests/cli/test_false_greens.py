"""Ways in which a suite's own code, or an old file, could turn what was not tested into a pass."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

TWO_CASES = "smoke: [{model: tiny}, {model: moe, beams: 2}]"
PASSES = "def test_it(case): assert case"
FAILED_GATE = """
import pytest
from enginegate.gates.verdict import Finding

def test_it(engine):
    verdict = engine.context.conclude([Finding("fidelity", "failed", "planted")])
    """


@pytest.fixture
def run(cli, suites, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(tests, *flags, **files):
        folder = suites(TWO_CASES, tests)
        for name, text in files.items():
            (folder / "demo" / f"{name}.py").write_text(text)
        return cli("run", "--suites", folder, *flags)

    return run


@pytest.mark.parametrize(
    ("tests", "code", "message"),
    [
        ("import pytest\n@pytest.mark.xfail\ndef test_it(case): assert not case", 3, "Use a line of waives.txt"),
        (
            "import pytest\ndef test_it(case): pytest.skip('no')\ndef test_other(): assert 1",
            3,
            "every check was skipped",
        ),
        (FAILED_GATE + "print(verdict.outcome)", 1, "planted"),
        (FAILED_GATE + "pytest.skip('no')", 1, "planted"),
    ],
)
def test_a_test_cannot_hide_its_result(run, tests, code, message):
    done = run(tests)
    assert (done.returncode, message in done.stdout) == (code, True), done.stdout


@pytest.mark.parametrize(
    ("conftest", "message"),
    [("def pytest_collection_modifyitems(items): del items[1]", "no test in"), ("raise SystemExit(0)", "sys.exit(0)")],
)
def test_a_conftest_cannot_drop_cases(command, suites, conftest, message):
    (folder := suites(TWO_CASES, PASSES)).joinpath("demo/conftest.py").write_text(conftest)
    done = command("run", "--suites", folder)
    assert (done.returncode, message in done.stdout) == (3, True), done.stdout


def test_a_file_that_skips_itself_is_listed(run):
    done = run(PASSES, test_more="import pytest\npytest.importorskip('no_such_package')")
    assert "the whole file was skipped: could not import 'no_such_package'" in done.stdout


def test_merging_into_a_runs_folder_keeps_its_failures(run, cli):
    assert run("def test_it(settings): assert settings.beams == 2").returncode == 1
    assert cli("run", "--suites", "my suites", "-k", "beams2", "--out", "reports/again").returncode == 0
    for _ in range(2):
        assert cli("report", "reports").returncode == 1
        assert json.loads(Path("reports/summary.json").read_text())["counts"]["tests"] == 3


def test_shards_that_all_match_nothing_are_red(run, cli):
    for shard in "12":
        run(PASSES, "-k", "typo", "--shard", f"{shard}/2", "--out", f"jobs/{shard}")
    run(PASSES, "--out", "jobs/other")
    done = cli("report", "jobs")
    assert (done.returncode, "has a check that matches" in done.stdout) == (1, True)


def test_another_commit_is_not_resumed(run):
    commit = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm.", "--allow-empty"]
    subprocess.run(["git", "init", "-q"], check=True)
    subprocess.run(commit, check=True)
    assert run(PASSES).returncode == run(PASSES, "--resume").returncode == 0
    subprocess.run(commit, check=True)
    assert "changed: the git commit" in run(PASSES, "--resume").stderr


def test_a_run_that_cannot_start_leaves_no_green(run, cli):
    assert run(PASSES).returncode == 0
    assert run(PASSES, "no_such_suite").returncode == 2
    assert cli("report", "reports", "--out", "merged").returncode == 3


@pytest.mark.parametrize(("polls", "code"), [(3, 0), (10**6, 3)])
def test_gpu_memory_is_waited_for_and_a_leak_is_blamed(run, monkeypatch, polls, code):
    """The fake driver goes on listing the rank for that many questions."""
    left = iter(range(polls))
    monkeypatch.setattr("enginegate.launch.process.tree._RELEASE_SECONDS", 1)
    monkeypatch.setattr(
        "enginegate.plan.machine.gpu_processes",
        lambda: set() if next(left, None) is None else {int(Path("pid").read_text())},
    )
    tests = """
        import pathlib
        def test_it(engine):
            pool = engine.context.session.pool
            (pid,) = pool.get("engine", 1, {"CUDA_VISIBLE_DEVICES": "GPU-a"}).call("os:getpid", timeout=60)
            pathlib.Path("pid").write_text(str(pid))
            pool.end("engine")
    """
    done = run(tests, "-k", "beams2")
    assert (done.returncode, "still holds GPU memory" in done.stdout) == (code, bool(code))
    assert code or next(left, None) is None
