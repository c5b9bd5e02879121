"""What was not tested, and one cause for each defect, in the terminal and in the report's files."""

import json
from pathlib import Path

import pytest

from enginegate.gates import wording
from enginegate.gates.verdict import Finding
from enginegate.report.causes import causes_of
from enginegate.report.clean import cleaned
from enginegate.report.files import write_report
from enginegate.report.results import Result, problem, ran_on
from enginegate.report.runs import RunRecord


def check(name, *findings, outcome="passed", case="llama-float32", message="", **facts):
    facts |= {"case": case, "model": case.split("-")[0], "findings": [finding.as_fact() for finding in findings]}
    message = message or "\n".join(str(finding) for finding in findings if finding.outcome == "failed")
    return Result(suite="s", name=f"{name}[{case}]", outcome=outcome, message=message, facts=facts)


def failing(name, gate, summary, **facts):
    return check(name, Finding(gate, "failed", summary), outcome="failed", **facts)


def test_every_view_counts_and_lists_what_was_not_tested(report):
    unreached = Finding("not reached", "passed", "a; b", details=("the window; at 64", "positions from 284"))
    results = [
        check("one", unreached),
        check("two", unreached),
        check("three", outcome="skipped", message="needs 2 GPUs"),
        Result(suite="ci", name="gpu", outcome="skipped", message="no GPU job ran", facts={"switched_off": "GPU jobs"}),
    ]
    write_report(results, Path("a"), [RunRecord(id="r", ended=1, left_out=("s-big: TP 3 does not divide 4",))])
    done = report("a")
    markdown = Path("reports/summary.md").read_text()
    listed = [
        "switched off: no GPU job ran",
        "skipped in 1 check: needs 2 GPUs",
        "not reached in 2 checks: the window; at 64",
        "not reached in 2 checks: positions from 284",
        "left out: s-big: TP 3 does not divide 4",
    ]
    assert "\n  ".join(listed) in done.stdout
    assert "\n- ".join(listed) in markdown
    assert "PASSED without GPU jobs: 2 passed, 0 failed, 0 errored, 2 skipped; 5 things not tested." in done.stdout
    assert markdown.startswith("## enginegate: passed without GPU jobs; 5 things not tested\n")
    assert [one["checks"] for one in done.summary["not_tested"]] == [1, 1, 2, 2, 0]


def test_a_run_lists_what_its_plan_left_out(cli, suites):
    tests = "import pytest\ndef test_it(case): pass\n@pytest.mark.cases(where=lambda c: 0)\ndef test_typo(case): pass"
    folder = suites("smoke: [{model: tiny}, {model: tiny, quant: nvfp4}]", tests)
    assert cli("run", "--suites", folder).returncode == 0
    assert [one["what"] for one in json.loads(Path("reports/summary.json").read_text())["not_tested"]] == [
        "demo-tiny-float32-nvfp4: the torch backend has no nvfp4 kernels",
        "tests of demo that apply to no case here: test_typo",
    ]
    assert "any check that -k 'test_it' does not match" in cli("run", "--suites", folder, "-k", "test_it").stdout


def test_a_finding_keeps_every_problem():
    problems = [f"problem {number}" for number in range(8)]
    assert Finding.of("scales", problems, "").as_fact()["details"] == problems


def test_too_many_problems_do_not_cost_a_check_its_findings():
    finding = Finding.of("scales", [f"{number} {'wide ' * 20}" for number in range(1000)], "")
    (result,) = cleaned([check("scales", finding, outcome="failed")])
    assert result.facts["findings"][0]["details"][100].startswith("and 900 more")


def test_one_defect_is_told_once(report):
    results = [
        failing("ragged", "fidelity", "wrong\n  off by 3%\n  trigger: none found"),
        failing("long", "fidelity", "wrong\n  off by 40%\n  trigger: from position 64"),
        failing("tokens", "choices", "4 of 9 greedy tokens"),
        failing("task", "exact match", "3.0 against 50.0"),
        failing("ragged", "fidelity", "wrong\n  off by 5%", case="phi-float16"),
        failing("stops", "stopping", "went on"),
        check("crash", outcome="failed", message="the engine failed: rank 0 died"),
        check("later", outcome="errored", message="not run: in an earlier check", after_failure=True),
    ]
    causes = causes_of(results)
    assert [len(cause.members) for cause in causes] == [5, 2, 1]
    assert causes[0].headline == "llama and 1 more: fidelity: wrong"
    write_report(results, Path("a"))
    for told in (report("a").stdout, Path("reports/summary.md").read_text()):
        assert told.count("fidelity: wrong") == 1
        assert "cause: long (trigger: from position 64), tokens, task, ragged[phi-float16]" in told
        assert told.count("Next: ") == 2


def test_causes_that_differ_only_in_numbers_are_one():
    messages = [
        "3 of 40 are over\nworst: a",
        "1,200 of 38 are over\nworst: b",
        "12 of 38 are over\n  trigger: decoding alone",
        "def test():\nE   KeyError: 'x'",
        "def test():\nE   ValueError",
        "Traceback (most recent call last):\n  File a\nOSError: no fp8",
        "Traceback (most recent call last):\n  File a\nOSError: no fp16",
    ]
    causes = causes_of([problem("s", "t", message) for message in messages])
    assert [len(cause.members) for cause in causes] == [2, 1, 1, 1, 1, 1]


def test_what_was_emulated_stays_with_its_device():
    results = [
        check("a", backend="torch", device="CPU", emulated=["FP8 arithmetic"]),
        check("a", backend="torch", device="H100", emulated=[]),
    ]
    assert ran_on(results) == "torch on CPU (emulated: FP8 arithmetic), torch on H100"


@pytest.mark.parametrize(
    ("nats", "words"),
    [
        (1e-7, "0.00001%"),
        (4.2e-4, "0.042%"),
        (0.49, "63%"),
        (3.2, "a factor of 25"),
        (1400, "a factor of over 1,000,000"),
    ],
)
def test_an_error_is_worded_as_a_change_of_probability(nats, words):
    assert wording.error(nats) == words


def test_no_figure_has_an_exponent():
    assert [wording.ratio(value) for value in (0.5, 2.634, 99.99, 1180.0, 3e7)] == [
        *("0.50", "2.63", "100", "1,200", "30,000,000")
    ]
