import shlex

import pytest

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
    outcomes = ["failed", "errored", "errored", "failed", "passed", "errored"]
    assert [case["outcome"] for case in done.summary["cases"]] == outcomes
    assert all("rank 0 of 1 died" in message for message in messages[:3])
    assert [message.startswith("not run") for message in messages[:3]] == [False, True, True]
    assert "planted" in messages[3]
    assert "sent no request" in messages[5]


@pytest.mark.integration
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
        (TWO_CASES, "def test_it(engine): return", [], 3, "returned without using its engine"),
        (TWO_CASES, "def test_it(case): assert case", ["--min-checks", "3"], 3, "only 2 checks reached a verdict"),
        ("smoke: []", "def test_it(case): assert case", [], 3, "no case is planned"),
    ],
)
def test_nothing_tested_is_never_green(command, suites, suite, tests, arguments, code, message):
    done = command("run", "--suites", suites(suite, tests), *arguments)
    assert done.returncode == code
    assert message in done.stdout + done.stderr


def test_a_test_that_no_case_reaches_is_listed_by_the_nightly_tier(command, suites):
    tests = """
        import pytest
        def test_it(case): assert case
        @pytest.mark.cases(where=lambda case: case.settings.quant)
        def test_quantized(case): assert case
    """
    done = command("run", "--suites", suites(TWO_CASES, tests), "--tier", "nightly")
    assert outcomes(done)["demo/test_demo.py::test_quantized"] == "skipped"


def test_doctor_starts_real_ranks_and_lists_the_suites(cli):
    done = cli("doctor")
    assert done.returncode == 0
    for words in ("started two ranks", "computes on cpu", "suite lora"):
        assert words in done.stdout
