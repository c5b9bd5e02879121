"""However a run ends, it leaves a true report and nothing else. The ranks are real, and load no model."""

import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
leftovers = runpy.run_path(str(ROOT / "tests/launch/behaviours.py"))["leftovers"]
THREE_CASES = "smoke: [{model: tiny}, {model: tiny, beams: 2}, {model: tiny, beams: 3}]"
RUN = [sys.executable, "-m", "enginegate", "run"]
STALLS = """
    import json, multiprocessing, os, pathlib, subprocess, time

    def test_first(settings):
        with open("ran", "a") as ran:
            print(settings.beams, file=ran)
        assert settings.beams != int(os.environ.get("WRONG", 0))

    def test_second(engine, settings):
        worker = engine.context.session.pool.get("engine", 1, {})
        if settings.beams == 2 and not pathlib.Path("made").exists():
            (made,) = worker.call("behaviours:litter", timeout=60)
            made["pids"] += [os.getpid(), subprocess.Popen(["sleep", "60"], start_new_session=True).pid]
            if os.environ.get("FORK"):
                (fork := multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])).start()
                made["pids"].append(fork.pid)
            pathlib.Path("making").write_text(json.dumps(made | {"controller": os.getpid()}))
            pathlib.Path("making").rename("made")
            worker.call("time:sleep", 60, timeout=60)
"""


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def cases(out):
    return json.loads((out / "summary.json").read_text())["cases"]


@pytest.fixture
def stalled(tmp_path, suites, monkeypatch):
    """Starts a command that runs the suite, and waits until it is in the middle of the second case."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/launch"), prepend=":")
    suites(THREE_CASES, STALLS).rename(tmp_path / "suites")
    for name in ("Makefile", "noxfile.py", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)

    def stalled(command):
        # A shell has its background jobs ignore Ctrl-C, and these tests may be one.
        hears = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
        process = subprocess.Popen(command, cwd=tmp_path, start_new_session=True, preexec_fn=hears)
        assert eventually(lambda: (tmp_path / "made").exists() or process.poll() is not None)
        return process, json.loads((tmp_path / "made").read_text())

    return stalled


@pytest.mark.integration
@pytest.mark.parametrize(
    ("target", "name"),
    [("group", "SIGINT"), ("group", "SIGKILL")]
    + [(target, name) for target in ("make", "nox", "controller") for name in ("SIGTERM", "SIGKILL")],
)
def test_a_signal_leaves_a_true_report_and_nothing_else(stalled, tmp_path, target, name):
    make, made = stalled(["make", "demo", f"NOX={sys.executable} -m nox --no-venv"])
    nox = psutil.Process(made["controller"]).ppid()
    made["pids"] += [process.pid for process in psutil.Process(make.pid).children(recursive=True)]
    os.kill(
        {"group": -make.pid, "make": make.pid, "nox": nox, "controller": made["controller"]}[target],
        signal.Signals[name],
    )
    assert make.wait() != 0
    assert eventually(lambda: not leftovers(made)), leftovers(made)
    results = cases(tmp_path / "reports/suites/demo")[:6]
    assert [case["outcome"] for case in results] == ["passed"] * 3 + ["errored"] * 3
    assert [case["message"].split(":")[0] for case in results[3:]] == ["cut off", "not run", "not run"]


def test_a_killed_run_goes_on_where_it_was(stalled, command, tmp_path, monkeypatch):
    monkeypatch.setenv("FORK", "1")
    run, made = stalled(RUN)
    run.kill()
    run.wait()
    done = command("run", "--resume")
    assert done.returncode == 0, done.stdout
    assert (tmp_path / "ran").read_text().split() == ["1", "2", "2", "3"]
    assert [case.get("resumed", False) for case in done.summary["cases"]] == [True] * 2 + [False] * 4
    assert done.summary["cases"][3]["retries"] == ["cut off: the run was stopped"]
    assert eventually(lambda: not leftovers(made))

    (tmp_path / "suites/demo/test_more.py").write_text("def test_it(case): assert case")
    refused = command("run", "--resume")
    assert (refused.returncode, refused.summary) == (2, None)
    assert (tmp_path / "reports/summary.json.previous").exists()
    assert "these have changed: the suite files." in refused.stderr


def test_a_wrong_answer_is_not_tried_again(stalled, command, tmp_path, monkeypatch):
    monkeypatch.setenv("WRONG", "2")
    run, _ = stalled(RUN)
    run.terminate()
    assert run.wait() == 1
    monkeypatch.delenv("WRONG")
    assert command("run", "--resume").returncode == 1
    assert (tmp_path / "ran").read_text().split() == ["1", "2", "3"]


@pytest.mark.integration
def test_the_journal_gives_the_report_when_every_process_was_killed(stalled, command, tmp_path):
    run, _ = stalled(RUN)
    assert "another run is writing to" in command("run").stderr
    for child in psutil.Process(run.pid).children():
        if "enginegate.run.watchdog" in child.cmdline() or child.name() == "sleep":
            child.kill()
    run.kill()
    run.wait()
    assert [case["outcome"] for case in cases(tmp_path / "reports")] == ["errored"]
    with (tmp_path / "reports/journal.jsonl").open("a") as journal:
        journal.write('{"event": "result", "che')
    merged = command("report", "reports")
    assert (merged.returncode, merged.summary["counts"]["passed"], merged.summary["counts"]["errored"]) == (1, 3, 3)


@pytest.mark.integration
def test_the_deadline_ends_a_test_that_swallows_the_interrupt(command, suites):
    tests = """
        import contextlib, time
        def test_it(case):
            while True:
                with contextlib.suppress(KeyboardInterrupt):
                    time.sleep(60)
    """
    done = command("run", "--suites", suites(THREE_CASES, tests), "--deadline", "2")
    assert (done.returncode, done.summary["verdict"]) == (3, "inconclusive")


def test_a_process_that_a_test_forgets_is_ended_and_blamed(command, suites):
    tests = """
        import subprocess, time
        def test_leaks(settings):
            if settings.beams == 2:
                print(subprocess.Popen(["sleep", "60"], start_new_session=True, env={}).pid)
                time.sleep(0.1)
    """
    done = command("run", "--suites", suites(THREE_CASES, tests))
    assert done.returncode == 3
    blamed = done.summary["cases"][2]
    assert blamed["name"] == "test_leaks[demo-tiny-float32-beams2] (clean-up)"
    assert not psutil.pid_exists(int(blamed["message"].split("(")[1].split(")")[0]))
    assert command("run", "--suites", "my suites", "--deadline", "600", "--resume").returncode == 3


def test_a_thread_that_a_test_forgets_does_not_hold_the_exit(command, suites):
    tests = "import threading\ndef test_it(case): threading.Thread(target=threading.Event().wait).start()"
    assert command("run", "--suites", suites(THREE_CASES, tests)).returncode == 0


def test_a_launch_that_was_never_closed_is_ended_and_no_test_is_blamed(command, suites):
    """As when an interrupt lands between a launch's start and its place in the pool."""
    tests = """
        import os, pathlib
        from enginegate.launch.process.tree import ProcessTree
        trees = []
        def test_it(case):
            trees.append(ProcessTree(["sleep", "60"], os.environ, pathlib.Path("log"), [pathlib.Path(case.id)]))
    """
    folder = suites(THREE_CASES, tests)
    assert command("run", "--suites", folder).returncode == 0
    assert not list(folder.parent.glob("demo-*"))
