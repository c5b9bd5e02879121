"""What a report says about one case, and how this machine differs from the one that ran it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from enginegate.errors import InputError, unknown
from enginegate.report.files import SCHEMA
from enginegate.report.junit import read_report
from enginegate.report.results import Result
from enginegate.report.runs import RunRecord
from enginegate.report.summary import read_summary

_CASES_NAMED = 12
_FACTS = ("run", "repeat", "revision", "longest_prompt", "in_flight")
"""What `repro` needs of a summary, beyond what `compare` does."""


@dataclass(frozen=True)
class Original:
    case: str
    checks: list[Result]
    run: RunRecord | None
    passed_cases: set[str]
    """The cases of the same run whose checks all passed."""

    def fact(self, name: str) -> Any:
        return next((check.facts[name] for check in self.checks if check.facts.get(name) is not None), None)

    @classmethod
    def read(cls, report: Path, name: str) -> "Original":
        """`name` is a case's id, or the name of one of its checks."""
        results, runs = _read(report)
        own = [result for result in results if isinstance(result.facts.get("case"), str)]
        found = [result for result in own if name in (result.facts["case"], f"[{result.facts['case']}]", result.name)]
        if not found:
            red = [result.facts["case"] for result in own if result.outcome in ("failed", "errored")]
            known = list(dict.fromkeys(red or [result.facts["case"] for result in own]))[:_CASES_NAMED]
            raise InputError(f"{report}: {unknown('case', name, known)}")
        # Several runs may hold the case, such as one for each GPU type. The one that went wrong is wanted.
        chosen = min(found, key=lambda result: ("failed", "errored", "passed", "skipped").index(result.outcome))
        same_run = [result for result in own if result.facts.get("run") == chosen.facts.get("run")]
        cases = {outcome: set[str]() for outcome in ("passed", "failed", "errored", "skipped")}
        for result in same_run:
            cases[result.outcome].add(result.facts["case"])
        return cls(
            chosen.facts["case"],
            [result for result in same_run if result.facts["case"] == chosen.facts["case"]],
            next((run for run in runs if run.id == chosen.facts.get("run")), None),
            cases["passed"] - cases["failed"] - cases["errored"],
        )


def report_file(report: Path) -> Path:
    if not report.is_dir():
        return report
    return next(
        (report / name for name in ("summary.json", "junit.xml") if (report / name).is_file()), report / "summary.json"
    )


def _read(report: Path) -> tuple[list[Result], list[RunRecord]]:
    file = report_file(report)
    if ".xml" in map(str.lower, file.suffixes) and file.is_file():
        found = read_report(file)
        return found.results, list(found.runs)
    results, data = read_summary(file), json.loads(file.read_bytes())
    for result, entry in zip(results, data["cases"], strict=True):
        result.facts.update({name: entry.get(name) for name in _FACTS})
    try:
        return results, [RunRecord.model_validate(run) for run in data.get("runs", ())]
    except (ValidationError, TypeError):
        raise InputError(f"{file}: its `runs` are not those of schema {SCHEMA}.") from None


def differences(there: RunRecord, here: RunRecord) -> Iterator[tuple[str, str, str]]:
    described = _described(there), _described(here)
    for name in described[0] | described[1]:
        if (first := described[0].get(name) or "none") != (second := described[1].get(name) or "none"):
            yield name, first, second


def _described(run: RunRecord) -> dict[str, str | None]:
    names = [gpu.name for gpu in run.gpus]
    return {
        "commit": run.commit and run.commit[:12] + " with changes" * run.modified,
        "GPUs": ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names)),
        "driver": run.driver,
        "CUDA": run.cuda,
        "image": run.image,
        **run.ngc,
        "enginegate": run.enginegate,
        **run.packages,
        "Python": run.python,
        "system": run.system,
        "CPU": f"{run.cpu}, {run.cores} cores",
    }
