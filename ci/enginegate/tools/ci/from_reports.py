"""What a pipeline takes from finished reports: GitHub's step summary and annotations, and the durations of cases."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from enginegate.errors import InputError
from enginegate.plan.schema import TIERS
from enginegate.plan.shards import Durations
from enginegate.report.junit import Report
from enginegate.report.redact import redact
from enginegate.report.results import Result, by_cause
from enginegate.report.text import inert, one_line, printable

MAX_ERRORS = 10
"""GitHub drops those past this many in one step."""
_MESSAGE, _TITLE = 3000, 200
"""The runner cuts a message at 4,096 characters."""


def annotations(results: Sequence[Result], notice: str | None = None) -> Iterator[str]:
    """One workflow command for each cause of failure."""
    causes = list(by_cause(results, loosely=True).values())
    shown = causes if len(causes) <= MAX_ERRORS else causes[: MAX_ERRORS - 1]
    for first, *others in shown:
        title = one_line(redact(first.name), _TITLE) + (f" and {len(others):,} more" if others else "")
        text = printable(redact(first.message or first.output or first.outcome), _MESSAGE)
        if repeat := first.facts.get("repeat"):
            text += f"\nRepeat with: {printable(redact(str(repeat)), 1000)}"
        yield _command("error", title, text)
    if left := len(causes) - len(shown):
        yield _command("error", "enginegate", f"{left:,} more causes are in the report.")
    if notice:
        yield _command("warning", "enginegate", notice)


def append_step_summary(out: Path) -> None:
    """summary.md is far below the limit of 1 MiB."""
    if target := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(target).open("ab") as file:
                file.write((out / "summary.md").read_bytes())
        except OSError as error:
            raise InputError(f"cannot write to GITHUB_STEP_SUMMARY, {target} ({error.strerror}).") from None


def _command(kind: str, title: str, message: str) -> str:
    return f"::{kind} title={_escaped(title).replace(':', '%3A').replace(',', '%2C')}::{_escaped(message)}"


def _escaped(text: str) -> str:
    return inert(text).replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def measured(report: Report) -> dict[tuple[str, str, str], float]:
    """By backend, tier and case: the longest that any run took. An error, -k or --reuse can cut a case short."""
    runs = {run.id: run for run in report.runs if run.tier in TIERS and run.backend and not run.keyword}
    totals: dict[tuple[str, str], float] = {}
    broken = set()
    for result in report.results:
        run, case = result.facts.get("run"), result.facts.get("case")
        if isinstance(run, str) and isinstance(case, str) and run in runs and result.outcome != "skipped":
            totals[run, case] = totals.get((run, case), 0) + result.seconds
            if result.outcome == "errored" or result.facts.get("reused"):
                broken.add((run, case))
    longest: dict[tuple[str, str, str], float] = {}
    for run, case in totals.keys() - broken:
        key = (runs[run].backend, runs[run].tier, case)
        longest[key] = max(longest.get(key, 0), totals[run, case])
    return longest


def updated(durations: Durations, times: dict[tuple[str, str, str], float]) -> Durations:
    seconds = durations.model_dump()["seconds"]
    for (backend, tier, case), time in times.items():
        seconds.setdefault(backend, {}).setdefault(tier, {})[case] = min(time, 999_999)
    return Durations(seconds=seconds)
