"""A command that ends early leaves no green report behind, and one that loses its output ends in good order."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from enginegate.report.files import write_report
from enginegate.report.results import Result
from enginegate.report.stale import FILES

ENGINEGATE = [sys.executable, "-m", "enginegate"]


def green(folder):
    write_report([Result(suite="s", name="t", outcome="passed")], Path(folder))
    Path(folder, "journal.jsonl").touch()


def left_in(folder):
    return [name for name in FILES if Path(folder, name).exists()]


@pytest.fixture
def attempt(cli):
    def attempt(words):
        with contextlib.suppress(SystemExit):
            cli(*words.split())

    return attempt


@pytest.mark.parametrize(
    ("words", "out"),
    [
        ("run --tier nightlyy", "reports"),
        ("run --shard 3/2 --out=there", "there"),
        ("run --output there", "there"),
        ("run --out", "reports"),
        ("run --slurm --time never", "reports/shards/1"),
        ("run --dry-run", "reports"),
        ("rnu", "reports"),
        ("--tier pr run", "reports"),
        ("check", "reports"),
        ("report nowhere", "reports"),
        ("reprot nowhere", "reports"),
        ("report nowhere --expect many --out there", "there"),
        ("repro nowhere case", "reports/repro"),
        ("repro --minimise", "reports/repro"),
    ],
)
def test_an_early_end_retires_the_earlier_report(attempt, words, out):
    green(out)
    attempt(words)
    assert left_in(out) == []
    assert Path(out, "junit.xml.previous").exists()


@pytest.mark.parametrize(
    "words",
    [
        *("run --help", "report -h", "run --tier x --out there", "repro reports case --out reports"),
        *("repro reports/summary.json case --out reports", "repro nowhere case --dry-run --out reports"),
        *(f"{command} --nonsense" for command in ("plan", "compare", "cache", "schema", "drill", "ci", "doctor")),
    ],
)
def test_a_report_that_was_not_to_be_replaced_stays(attempt, words):
    green("reports")
    attempt(words)
    assert left_in("reports") == list(FILES)


@pytest.mark.parametrize("words", ["reports nowhere", "reports/junit.xml nowhere", ". --expect many"])
def test_a_merge_that_fails_keeps_its_input_and_can_be_tried_again(attempt, cli, words):
    green("reports")
    attempt(f"report {words}")
    assert left_in("reports") == ["junit.xml"]
    assert cli("report", "reports").returncode == 0
    assert left_in("reports") == list(FILES)


def test_a_run_that_is_killed_while_it_plans_leaves_no_earlier_report(suites, tmp_path):
    green(tmp_path / "reports")
    folder = suites("smoke: [{model: tiny}]")
    (folder / "models.yaml").unlink()
    os.mkfifo(folder / "models.yaml")
    run = subprocess.Popen([*ENGINEGATE, "run", "--suites", folder], cwd=tmp_path)
    with (folder / "models.yaml").open("w"):  # returns once the run reads it
        run.kill()
        run.wait()
    assert left_in(tmp_path / "reports") == []


def with_reader_gone(arguments, folder):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with os.fdopen(write_end, "w") as pipe:
        return subprocess.run([*ENGINEGATE, *arguments], cwd=folder, stdout=pipe, stderr=subprocess.PIPE, text=True)


def redirected(redirection, arguments, folder):
    command = ["sh", "-c", f'"$@" {redirection}', "sh", *ENGINEGATE, *arguments]
    return subprocess.run(command, cwd=folder, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize("redirection", [None, "<&- >&- 2>&-"], ids=["broken", "closed"])
def test_a_run_whose_output_is_lost_still_reaches_its_verdict(suites, tmp_path, redirection):
    arguments = ["run", "--suites", suites("smoke: [{model: tiny}]", "def test_it(case): assert case")]
    done = redirected(redirection, arguments, tmp_path) if redirection else with_reader_gone(arguments, tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads((tmp_path / "reports/summary.json").read_text())["verdict"] == "passed"


def test_a_listing_that_is_lost_is_no_success(tmp_path):
    gone = with_reader_gone(["cache", "ls"], tmp_path)
    assert (gone.returncode, gone.stderr) == (141, "")
    full = redirected(">/dev/full", ["cache", "ls"], tmp_path)
    assert (full.returncode, full.stderr) == (3, "enginegate: cannot write the output (No space left on device).\n")


def test_no_control_code_or_secret_of_a_users_reaches_the_terminal(cli, suites, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "made-up-4f9a0c1e7b2d")
    folder = suites('smoke: [{model: tiny}]\nserver: {command: [serve, "\\e[2J", "{port}"]}')
    (folder / "waives.txt").write_text("gone XFAIL (\x1b[31m made-up-4f9a0c1e7b2d)")
    said = cli("plan", "--suites", folder, "--backend=openai", "--commands").stdout + cli("plan", "\x1b[0m").stderr
    with pytest.raises(SystemExit):
        cli("plan", "--\x1b[1m", "--key=made-up-4f9a0c1e7b2d")
    said += capsys.readouterr().err
    assert (said.count(r"\x1b["), said.count("[redacted]"), "\x1b" in said) == (4, 2, False)
