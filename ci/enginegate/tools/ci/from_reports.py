"""What a pipeline adds to finished reports and takes from them: jobs that were off, annotations and durations."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from enginegate.errors import InputError
from enginegate.plan.schema import TIERS
from enginegate.plan.shards import FILE_NAME, Durations
from enginegate.report.causes import causes_of
from enginegate.report.junit import Report
from enginegate.report.merge import gather
from enginegate.report.redact import redact
from enginegate.report.results import Result
from enginegate.report.text import inert, one_line, printable
from enginegate.tools.ci.files import write_text

MAX_ERRORS = 10
"""GitHub drops those past this many in one step."""
_MAX_TITLE = 200
_MAX_MESSAGE = 3000
_MAX_REPEAT = 1000
"""The runner cuts a message, with the command that repeats it, at 4,096 characters."""
_LONGEST_DURATION = 999_999
"""In seconds. durations.json takes only what is below a million."""

_Times = dict[tuple[str, str, str], float]
"""Seconds, by backend, tier and case."""


def with_gpu_jobs_off(report: Report, reason: str) -> Report:
    """The report with a skipped result that says why the GPU jobs did not run. With no reason, they did."""
    if not reason.strip():
        return report
    off = Result(
        suite="enginegate",
        classname="enginegate",
        name="(GPU jobs)",
        outcome="skipped",
        message=f"The GPU jobs were off: {reason.strip()}",
        facts={"switched_off": "the GPU jobs"},
    )
    if any(result.message == off.message and "switched_off" in result.facts for result in report.results):
        return report
    return Report([*report.results, off], report.runs)


def annotations(results: Sequence[Result], notice: str | None = None) -> Iterator[str]:
    """One workflow command for each cause of failure, and warnings for jobs that were off and for `notice`."""
    causes = [cause.members for cause in causes_of(results)]
    shown = causes if len(causes) <= MAX_ERRORS else causes[: MAX_ERRORS - 1]
    for first, *others in shown:
        title = one_line(redact(first.name), _MAX_TITLE)
        if others:
            title += f" and {len(others):,} more"
        text = printable(redact(first.message or first.output or first.outcome), _MAX_MESSAGE)
        if repeat := first.facts.get("repeat"):
            text += f"\nRepeat with: {printable(redact(str(repeat)), _MAX_REPEAT)}"
        yield _command("error", title, text)
    if left := len(causes) - len(shown):
        yield _command("error", "enginegate", f"{left:,} more causes are in the report.")
    for result in results:
        if result.facts.get("switched_off"):
            yield _command("warning", "enginegate", printable(redact(result.message), _MAX_MESSAGE))
    if notice:
        yield _command("warning", "enginegate", notice)


def append_step_summary(out: Path) -> None:
    """Add summary.md to the job's page on GitHub. It is far below the limit of 1 MiB."""
    if target := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(target).open("ab") as file:
                file.write((out / "summary.md").read_bytes())
        except OSError as error:
            raise InputError(f"cannot write to GITHUB_STEP_SUMMARY, {target} ({error.strerror}).") from None


def _command(kind: str, title: str, message: str) -> str:
    title = _escaped(title).replace(":", "%3A").replace(",", "%2C")
    return f"::{kind} title={title}::{_escaped(message)}"


def _escaped(text: str) -> str:
    return inert(text).replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def update_durations(reports: Sequence[Path], suites: Path, fresh: bool) -> int:
    """Write the times of the reports' cases to durations.json, and return how many. `fresh` forgets all others."""
    if not suites.is_dir():
        raise InputError(f"{suites}: no such folder. Name the one that holds models.yaml with --suites.")
    times = _measured(gather(reports, suites))
    if not times:
        raise InputError("these reports hold no case that ran to its end. Give the --out folder of a run without -k.")
    durations = Durations() if fresh else Durations.read(suites)
    write_text(suites / FILE_NAME, _updated(durations, times).text())
    return len(times)


def _measured(report: Report) -> _Times:
    """The longest that any run took over each whole case. An error, -k or --reuse can cut a case short."""
    runs = {run.id: run for run in report.runs if run.tier in TIERS and run.backend and not run.keyword}
    totals: dict[tuple[str, str], float] = {}
    cut_short = set()
    for result in report.results:
        run = result.facts.get("run")
        case = result.facts.get("case")
        if isinstance(run, str) and isinstance(case, str) and run in runs and result.outcome != "skipped":
            totals[run, case] = totals.get((run, case), 0) + result.seconds
            if result.outcome == "errored" or result.facts.get("reused"):
                cut_short.add((run, case))
    longest: _Times = {}
    for run, case in totals.keys() - cut_short:
        key = (runs[run].backend, runs[run].tier, case)
        longest[key] = max(longest.get(key, 0), totals[run, case])
    return longest


def _updated(durations: Durations, times: _Times) -> Durations:
    seconds = durations.model_dump()["seconds"]
    for (backend, tier, case), time in times.items():
        seconds.setdefault(backend, {}).setdefault(tier, {})[case] = min(time, _LONGEST_DURATION)
    return Durations(seconds=seconds)
