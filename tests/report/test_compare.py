import json
import runpy
import shutil
from pathlib import Path

import pytest

from enginegate.report.files import write_report
from enginegate.report.results import Result

STANDIN = runpy.run_path(str(Path(__file__).parents[1] / "trtllm" / "conftest.py"))
install, on_cpu = STANDIN["install"], STANDIN["on_cpu"]


def check(outcome="passed", name="test_one", message="", seconds=0, **facts):
    return Result(
        suite="demo", name=f"{name}[c]", outcome=outcome, message=message, seconds=seconds, facts={"case": "c", **facts}
    )


def finding(gate, summary="", **figures):
    return [{"gate": gate, "outcome": "passed", "summary": summary, "figures": figures}]


@pytest.fixture
def compare(cli):
    """Writes two reports, compares them, and adds the `found` of compare.json."""

    def compare(a, b, *flags):
        write_report(a, Path("a"))
        write_report(b, Path("b"))
        done = cli("compare", "a", "b/summary.json", "--out", "out", *flags)
        done.found = None if done.returncode == 2 else json.loads(Path("out/compare.json").read_text())
        return done

    return compare


@pytest.mark.parametrize(
    ("a", "b", "kind", "code"),
    [
        ("passed", "failed", "new_failures", 1),
        ("errored", "failed", "new_failures", 1),
        (None, "failed", "new_failures", 1),
        (None, "errored", "new_failures", 1),
        ("passed", "errored", "lost_coverage", 1),
        ("passed", "skipped", "lost_coverage", 1),
        ("passed", None, "lost_coverage", 1),
        ("failed", None, "lost_coverage", 1),
        ("failed", "failed", "still_failing", 0),
        ("failed", "passed", "fixed", 0),
        ("skipped", "passed", "gained_coverage", 0),
        (None, "passed", "gained_coverage", 0),
    ],
)
def test_a_changed_outcome(compare, a, b, kind, code):
    done = compare(*([check(name="test_steady"), *[check(outcome)] * bool(outcome)] for outcome in (a, b)))
    assert (done.returncode, done.found["unchanged"]) == (code, 1)
    assert [(c["check"], c["a"], c["b"]) for c in done.found[kind]] == [("test_one[c]", a or "absent", b or "absent")]


def test_runs_that_judged_nothing_in_common_give_no_verdict(compare):
    done = compare([check("skipped")], [check("skipped")])
    assert (done.returncode, done.found["verdict"]) == (3, "inconclusive")
    assert compare([check()], []).returncode == 1


@pytest.mark.parametrize(
    ("a", "b", "lost"),
    [
        ("beams (one reason; more)", "beams (another)", False),
        ("beams (a reason)", "beams (a reason); the batch limit of 8", True),
        ("positions from 512 to 2048", "positions from 1024 to 2048", False),
        ("positions from 512 to 2048", "positions from 256 to 2048", True),
    ],
)
def test_a_pass_that_reaches_less_has_lost_coverage(compare, a, b, lost):
    done = compare(*([check(findings=finding("not reached", text))] for text in (a, b)))
    assert (done.returncode, len(done.found["lost_coverage"])) == (lost, lost)


@pytest.mark.parametrize(
    ("a", "b", "moved"), [(1, 2, True), (2, 1, True), (1, 1.2, False), (0, 1, True), (1e-6, 1e-3, False)]
)
def test_fidelity_moves_against_each_runs_own_control(compare, a, b, moved):
    runs = [[check(findings=finding("fidelity", error=n * scale, control=scale))] for n, scale in ((a, 1), (b, 0.25))]
    done = compare(*runs)
    (move,) = done.found["fidelity"]
    assert (done.returncode, move["a"], move["b"], move["moved"]) == (0, a, b, moved)
    assert ("fidelity error/control" in done.stdout) == moved


def test_a_direction_gate_that_sees_less_is_listed(compare):
    runs = [[check(findings=finding("direction", smallest_change=change, worst_share=0.3))] for change in (0.02, 0.06)]
    done = compare(*runs)
    (move,) = done.found["fidelity"]
    assert (done.returncode, move["measure"], move["moved"]) == (0, "direction smallest_change", True)


@pytest.mark.parametrize(
    ("a", "b", "measure", "figures"),
    [
        (
            {"engine_seconds": 1, "generated_tokens": 100},
            {"engine_seconds": 20, "generated_tokens": 200},
            "engine tokens/s",
            (100, 10),
        ),
        (
            {"findings": finding("benchmark", tokens_per_second=90)},
            {"findings": finding("benchmark", tokens_per_second=9)},
            "benchmark tokens/s",
            (90, 9),
        ),
        ({"seconds": 2}, {"seconds": 20}, "seconds, with builds", (2, 20)),
    ],
)
def test_speed_is_shown_and_never_fails(compare, a, b, measure, figures):
    done = compare([check(**a)], [check(**b)])
    assert done.returncode == 0
    assert [(m["measure"], (m["a"], m["b"]), m["moved"]) for m in done.found["speed"]] == [(measure, figures, True)]
    assert "has no error bars" in done.stdout
    assert "has no error bars" in Path("out/compare.md").read_text()


def test_figures_that_are_not_numbers_are_passed_over(compare):
    broken = check("failed", findings=finding("fidelity", error=float("nan"), control=1, sensitivity=float("inf")))
    done = compare([check(findings=finding("fidelity", error=1, control=1, sensitivity=2))], [broken])
    assert (done.returncode, done.found["fidelity"]) == (1, [])


def of_model(model, configuration="float16", suite="check", outcome="passed"):
    case = f"{model}-{configuration}"
    facts = {"case": case, "model": model, "configuration": configuration}
    return Result(suite=suite, name=f"test_one[{case}]", outcome=outcome, facts=facts)


def test_a_checked_model_is_paired_with_its_copy(compare):
    same = compare([of_model("original")], [of_model("copy")])
    assert (same.returncode, same.found["unchanged"]) == (0, 1)
    assert "Paired: original-float16 of A with copy-float16 of B" in same.stdout
    worse = compare([of_model("original")], [of_model("copy", outcome="failed")]).found
    assert [(change["a"], change["b"]) for change in worse["new_failures"]] == [("passed", "failed")]
    assert (worse["lost_coverage"], worse["paired"]) == ([], {"original-float16": "copy-float16"})


@pytest.mark.parametrize(
    ("a", "b", "pair"),
    [
        ([of_model("old")], [of_model("new", "float16-fp8")], "old new"),
        ([of_model("old")], [of_model("old", "float32")], "old-float16 old-float32"),
        ([of_model("old")], [of_model("new"), of_model("newer")], "old newer"),
        (*([of_model(name, dtype, "demo") for dtype in ("float16", "float32")] for name in ("old", "new")), "old new"),
    ],
)
def test_other_cases_are_paired_only_on_request(compare, a, b, pair):
    unasked = compare(a, b)
    assert (unasked.returncode, "give --pair" in unasked.stdout) == (1, True)
    asked = compare(a, b, "--pair", *pair.split())
    assert (asked.returncode, asked.found["unchanged"]) == (0, len(a))


@pytest.mark.parametrize(
    ("pair", "words"), [("olf new", "Did you mean 'old'?"), ("old old", "only B has"), ("old new", "same suite")]
)
def test_a_pair_that_pairs_nothing_is_refused(compare, pair, words):
    done = compare([of_model("old")], [of_model("new", suite="demo")], "--pair", *pair.split())
    assert (done.returncode, words in done.stderr) == (2, True)


def test_what_was_not_reached_is_read_from_the_details(compare):
    def unreached(*details):
        return [check(findings=[finding("not reached", "some things")[0] | {"details": details}])]

    done = compare(unreached("beams"), unreached("beams", "one; or two"))
    assert [change["detail"] for change in done.found["lost_coverage"]] == ["not reached: one; or two"]


@pytest.mark.parametrize(
    ("reason", "code"), [("not reached: eviction", 0), ("not reached: eviction; beams", 1), ("needs a GPU", 1)]
)
def test_a_skip_loses_nothing_if_the_earlier_pass_had_missed_the_same(compare, reason, code):
    steady = check(name="test_steady")
    before = check(findings=finding("not reached", "eviction"))
    assert compare([steady, before], [steady, check("skipped", message=reason)]).returncode == code


def test_a_long_reason_is_cut_between_words(compare):
    compare([check()], [check("failed", message="unabbreviated " * 99)])
    assert " unabbreviated... |" in Path("out/compare.md").read_text()


def test_a_message_cannot_break_the_table(compare):
    compare([check()], [check("failed", message="a | b\n<script>")])
    assert "| c | test\\_one | passed | failed | a \\| b &lt;script&gt; |" in Path("out/compare.md").read_text()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "No such file"),
        ("<testsuites/>", "`enginegate report` makes one from JUnit"),
        ("[]", "is not a summary of a run"),
        ('{"schema": 2, "cases": []}', "upgrade enginegate"),
        ('{"schema": 1, "cases": []}', "cannot be a baseline"),
        ('{"schema": 1, "cases": [{"suite": "s", "name": "n", "outcome": "ok"}]}', "cases[0].outcome"),
    ],
)
def test_what_is_not_a_run_is_refused(cli, text, words):
    if text:
        Path("summary.json").write_text(text)
    done = cli("compare", ".", ".")
    assert done.returncode == 2
    assert words in done.stderr


@pytest.mark.integration
@pytest.mark.slow
def test_engines_on_1_2_pair_with_the_pytorch_runtime_of_1_3(install, on_cpu, suites, cli, tmp_path):
    """Both lines are the stand-in. Context FMHA is a choice of engine builds, so 1.3 leaves that case out."""
    tests = """
        from enginegate.gates import probes

        def test_batch(engine, reference):
            reference.judge(engine.run(probes.ragged_batch())).require()
    """
    case = "model: tiny, dtype: float16"
    folder = suites(f"smoke: [{{{case}}}, {{{case}, context_fmha: off}}]", tests)
    for line in ("1.2", "1.3"):
        site = install(line)
        done = on_cpu("run", "--suites", folder, "--out", tmp_path / line)
        assert done.returncode == 0, done.said
        shutil.rmtree(site)
    assert cli("compare", "1.2", "1.3", "--out", "out").returncode == 1
    found = json.loads(Path("out/compare.json").read_text())
    assert [("context_fmha" in change["case"], change["b"]) for change in found["lost_coverage"]] == [(True, "absent")]
    assert (found["unchanged"], found["new_failures"]) == (1, [])
    assert "fidelity error/control" in {move["measure"] for move in found["fidelity"]}
    assert [(move["case"], move["measure"]) for move in found["speed"]] == [("demo-tiny-float16", "engine tokens/s")]
