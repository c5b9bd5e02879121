"""waives.txt in real runs. Most of these checks need no engine, which keeps them quick."""

import json

import pytest

SUITE = "smoke: [{model: tiny}]\nmatrices: [{models: moe, tier: nightly}]"
TESTS = """
    from enginegate.errors import SetupError

    def test_good(case): pass
    def test_fixed(case): pass
    def test_flaky(case): pass
    def test_wrong(case): assert 1 == 2
    def test_unrunnable(case): raise SetupError("no driver")
"""


@pytest.fixture
def run(cli, suites, tmp_path):
    def run(waivers, *arguments, suite=SUITE, tests=TESTS):
        folder = suites(suite, tests)
        (folder / "waives.txt").write_text("\n".join(waivers))
        done = cli("run", "--suites", folder, *arguments)
        summary = json.loads((tmp_path / "reports" / "summary.json").read_text())
        done.checks = {check["name"].partition("[")[0]: check for check in summary["cases"]}
        done.outcomes = {name: check["outcome"] for name, check in done.checks.items()}
        return done

    return run


def test_a_waived_failure_is_neither_red_nor_a_pass_and_stale_lines_are_reported(run, tmp_path):
    done = run(
        [
            "demo/test_demo.py::test_wrong[demo-tiny-float32] XFAIL (bug 7) UNTIL 2999-01-01",
            "full:torch/*::test_unrunnable SKIP",
            "test_fixed",
            "test_flaky UNSTABLE",
            "demo-moe-float32 SKIP (nightly only)",
            "demo-gone-*",
            "test_good SKIP UNTIL 2020-01-01",
        ]
    )
    assert done.returncode == 0, done.stdout
    assert [name for name, outcome in done.outcomes.items() if outcome != "passed"] == ["test_wrong", "test_unrunnable"]
    assert done.checks["test_wrong"]["waiver"] == "waives.txt:1: XFAIL (bug 7) until 2999-01-01"
    assert "assert 1 == 2" in done.checks["test_wrong"]["message"]
    assert [line for line in done.stdout.splitlines() if line.startswith("waiver ")] == [
        "waiver expired: waives.txt:7: SKIP until 2020-01-01 for test_good",
        "waiver now passing (1 of its checks ran): waives.txt:3: XFAIL for test_fixed",
        "waiver unmatched: waives.txt:6: XFAIL for demo-gone-*",
    ]
    assert "unmatched" in (tmp_path / "reports" / "summary.md").read_text()


def test_errors_expired_waivers_and_other_platforms_stay_red(run):
    done = run(["test_unrunnable", "test_wrong UNTIL 2020-01-01", "full:H100/test_wrong", "test_wrong TIMEOUT (5)"])
    assert (done.returncode, done.outcomes["test_wrong"], done.outcomes["test_unrunnable"]) == (1, "failed", "errored")
    assert "Its waiver has expired: waives.txt:2" in done.checks["test_wrong"]["message"]


@pytest.mark.parametrize(("line", "later", "code"), [("test_dies", "errored", 3), ("test_d*", "skipped", 0)])
def test_a_check_that_a_death_kept_from_running_is_red_unless_it_is_waived_too(run, line, later, code):
    tests = """
        from enginegate.errors import CheckFailed

        def test_good(case): pass

        def test_dies(engine):
            engine.context.broken, engine.context.lost_engine = CheckFailed("the engine failed"), True
            engine.ranks()

        def test_does_not_run(engine): engine.ranks()
    """
    done = run([line], tests=tests)
    assert (done.outcomes["test_dies"], done.outcomes["test_does_not_run"], done.returncode) == ("skipped", later, code)


@pytest.mark.parametrize("line", ["* XFAIL", "demo SKIP"])
def test_a_suite_that_is_all_waived_is_not_green(run, line):
    done = run([line], "-k", "not unrunnable")
    assert done.returncode == 3
    assert "waived" in done.checks["(suite)"]["message"]


def test_a_bad_file_stops_run_and_plan(run, cli, tmp_path):
    for done in (run(["a SKPI"]), cli("plan", "--suites", tmp_path / "my suites")):
        assert (done.returncode, "waives.txt:1: unknown marker" in done.stderr) == (2, True)


@pytest.mark.integration
def test_timeout_and_skip_with_a_real_engine(run):
    tests = """
        from enginegate.gates import probes

        def test_greedy(engine, reference): reference.judge(engine.run(probes.ragged_batch())).require()
        def test_beams(engine, reference): reference.judge(engine.run(probes.beams())).require()
        def test_ranks(engine): assert engine.ranks()
    """
    suite = "timeout: 0.001\nsmoke: [{model: tiny, beams: 2}]"
    done = run(["demo-tiny-* TIMEOUT (10)", "test_beams SKIP"], suite=suite, tests=tests)
    assert done.outcomes == {"test_greedy": "passed", "test_beams": "skipped", "test_ranks": "passed"}
