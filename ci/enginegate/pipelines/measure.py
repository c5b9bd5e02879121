"""Takes the durations of cases from reports."""

from enginegate.plan.durations import Durations
from enginegate.plan.schema import TIERS
from enginegate.report.junit import Report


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
