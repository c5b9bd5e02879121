import shlex
import signal
import subprocess
import sys

import pytest

from enginegate.report.junit import read_junit

TWO_CASES = "smoke: [{model: tiny}, {model: tiny, beams: 2}]"


def outcomes(done):
    return {case["name"]: case["outcome"] for case in done.summary["cases"]}


def test_a_dead_rank_fails_its_case_and_the_run_goes_on(command, suites, llama):
    tests = """
        import os, signal, sys
        import pytest
        from enginegate.gates import probes

        @pytest.mark.in_worker
        def test_live(engine, settings):
            if settings.beams == 1:
                os.kill(os.getpid(), signal.SIGSEGV)
            assert engine.report().layers == (0, 1), "planted"

        def test_judged(engine, reference):
            reference.judge(engine.run(probes.ragged_batch())).require()
            assert not {"torch", "mpi4py"} & set(sys.modules)

        def test_verdict_never_looked_at(engine, reference):
            reference.judge(engine.run())
    """
    done = command("run", "--suites", suites(TWO_CASES, tests))
    assert done.returncode == 1
    messages = [case["message"] for case in done.summary["cases"]]
    assert [case["outcome"] for case in done.summary["cases"]] == ["failed"] * 4 + ["passed", "failed"]
    assert all("rank 0 of 1 died" in message for message in messages[:3])
    assert "planted" in messages[3]
    assert "no request was sent" in messages[5]


def test_a_feature_that_no_test_judges_is_an_error(command, suites):
    tests = """
        from enginegate.gates import probes
        def test_it(engine, reference): reference.judge(engine.run(probes.stopping()))
    """
    done = command("run", "--suites", suites("smoke: [{model: tiny, beams: 2}]", tests))
    assert done.returncode == 3
    assert "the case has beams, but no test" in done.stdout


def test_the_repeat_command_runs_that_case_alone(command, suites):
    done = command("run", "--suites", suites(TWO_CASES, "def test_beams(settings): assert settings.beams == 2"))
    repeated = command(*shlex.split(done.summary["cases"][0]["repeat"])[1:])
    assert outcomes(repeated) == {"test_beams[demo-tiny-float32]": "failed"}


@pytest.mark.parametrize(
    ("suite", "tests", "arguments", "code", "message"),
    [
        (TWO_CASES, "import pytest\ndef test_it(case): pytest.skip('no')", [], 3, "every check was skipped"),
        (TWO_CASES, "def test_it(): assert 1", [], 3, "no test in"),
        (TWO_CASES, "def test_it(case): assert case", ["-k", "typo"], 3, "matches no check"),
        (TWO_CASES, "def test_it(case): assert case", ["--require", "gpu"], 3, "--require gpu was given"),
        (TWO_CASES, "def test_it(case): assert case", ["-k", "and and"], 2, "Wrong expression"),
        (TWO_CASES, "def test_it(case) assert", [], 2, "SyntaxError"),
        ("smoke: []", "def test_it(case): assert case", [], 3, "no case is planned"),
    ],
)
def test_nothing_tested_is_never_green(command, suites, suite, tests, arguments, code, message):
    done = command("run", "--suites", suites(suite, tests), *arguments)
    assert done.returncode == code
    assert message in done.stdout + done.stderr


def test_a_cancelled_run_keeps_what_finished(suites, tmp_path):
    folder = suites(TWO_CASES, "import time\ndef test_it(settings): time.sleep(60 * (settings.beams - 1))")
    program = [sys.executable, "-u", "-m", "enginegate", "run", "--suites", folder]
    with subprocess.Popen(program, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as run:
        next(line for line in run.stdout if line.startswith("passed"))
        run.send_signal(signal.SIGTERM)
        run.communicate()
    assert run.returncode == 3
    assert [result.outcome for result in read_junit(tmp_path / "reports" / "junit.xml")] == ["passed", "errored"]


def test_doctor_starts_real_ranks_and_lists_the_suites(cli):
    done = cli("doctor")
    assert done.returncode == 0
    for words in ("started two ranks", "computes on cpu", "suite lora"):
        assert words in done.stdout
