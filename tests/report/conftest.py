import json
from pathlib import Path

import pytest

from enginegate.report.files import write_report
from enginegate.report.results import Result
from enginegate.report.runs import RunRecord


@pytest.fixture
def report(cli):
    """Runs `enginegate report`, and adds the `summary` that it left and the `errors` in that."""

    def report(*arguments, out="reports"):
        done = cli("report", *arguments, "--out", out)
        done.summary = json.loads(Path(out, "summary.json").read_text())
        done.errors = [case["message"] for case in done.summary["cases"] if case["outcome"] == "errored"]
        return done

    return report


@pytest.fixture
def job(cli):
    """Writes the report of a run whose checks passed. Takes its folder, then fields of its record."""

    def job(folder, checks=1, facts=(), **fields):
        run = RunRecord(**{"id": folder, "tier": "pr", "backend": "torch", "suites": ("fp8",)} | fields)
        results = [Result(suite="fp8", name=f"test_{n}", outcome="passed", facts=dict(facts)) for n in range(checks)]
        write_report(run.claim(results), Path(folder), [run])
        return run

    return job
