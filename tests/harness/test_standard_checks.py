"""Suites take their checks from the list that `enginegate check` runs."""

import json
from pathlib import Path

from enginegate.gates.verdict import Finding
from enginegate.harness.checks import Check

TESTS = """
    from enginegate import checks

    test_mine = checks.standard("planted", where=lambda case: case.model_name == "tiny")
"""


def test_a_standard_check_runs_where_it_applies_and_can_be_waived(cli, suites, monkeypatch):
    def judge(engine, reference):
        return engine.context.conclude([Finding("fidelity", "failed", "planted")])

    monkeypatch.setattr("enginegate.checks.CHECKS", [Check("planted", judge, lambda case: case.settings.beams > 1)])
    folder = suites("smoke: [{model: tiny, beams: 2}, {model: tiny}, {model: moe, beams: 2}]", TESTS)
    assert cli("run", "--suites", folder).returncode == 1
    cases = json.loads(Path("reports/summary.json").read_text())["cases"]
    assert [case["name"] for case in cases if case["outcome"] == "failed"] == ["test_mine[demo-tiny-float32-beams2]"]

    (folder / "waives.txt").write_text("demo/test_demo.py::test_mine SKIP\ndemo/test_demo.py::test_gone SKIP")
    unmatched = [line for line in cli("plan", "--suites", folder).stdout.splitlines() if "unmatched" in line]
    assert [line.rpartition("::")[2] for line in unmatched] == ["test_gone"]


def test_a_mistyped_check_is_named(cli, suites):
    done = cli("run", "--suites", suites("smoke: [{model: tiny}]", TESTS.replace("planted", "raged_batch")))
    assert done.returncode == 2
    assert "Did you mean 'ragged_batch'?" in Path("reports/summary.json").read_text()
