"""summary.md, short enough for a merge request's comment."""

from collections import Counter
from collections.abc import Iterator, Sequence

from enginegate.report.results import OUTCOMES, Result, by_cause, by_suite, counts, ran_on, skip_reasons, verdict
from enginegate.report.runs import RunRecord
from enginegate.report.text import inline, printable

MAX_BYTES = 60_000
"""GitHub takes 65,536 characters in a comment."""
_SUITES, _CAUSES, _REASONS = 30, 10, 5
_CUT = "There is more in index.html."


def summary_markdown(results: Sequence[Result], runs: Sequence[RunRecord]) -> str:
    text = ""
    for block in _blocks(results, runs):
        if len(f"{text}{block}\n\n{_CUT}\n".encode()) > MAX_BYTES:
            return f"{text}{_CUT}\n"
        text += f"{block}\n\n"
    return text[:-1]


def _blocks(results: Sequence[Result], runs: Sequence[RunRecord]) -> Iterator[str]:
    tally = counts(results)
    yield f"## enginegate: {verdict(results)}"
    totals = ", ".join(f"{tally[outcome]:,} {outcome}" for outcome in OUTCOMES if tally[outcome]) or "Nothing ran"
    tiers = ", ".join(dict.fromkeys(run.tier for run in runs if run.tier))
    commits = ", ".join(dict.fromkeys(run.commit[:12] for run in runs if run.commit))
    yield totals + (f" in the {inline(tiers)} tier" if tiers else "") + (f" at {inline(commits)}." if commits else ".")
    if results:
        yield _suite_table(results)
    causes = list(by_cause(results, loosely=True).values())
    for first, *others in causes[:_CAUSES]:
        said = printable(first.message or first.output, 1500)
        text = "\n".join(filter(None, (said, printable(first.facts.get("repeat") or "", 1000))))
        title = inline(first.name, 200) + (f" and {len(others):,} more" if others else "")
        yield "\n".join([f"**{first.outcome}**: {title}", "", *(f"    {line}" for line in text.splitlines())]).rstrip()
    if len(causes) > _CAUSES:
        yield f"{len(causes) - _CAUSES:,} more causes are in index.html."
    yield from _tallied("Skipped", skip_reasons(results))
    waivers = Counter(result.facts["waiver"] for result in results if result.facts.get("waiver"))
    yield from _tallied("Waived", dict(waivers.most_common()))
    yield from _tallied("Waivers to look at", Counter(note for run in runs for note in run.waiver_notes))
    if reused := sum(bool(result.facts.get("reused")) for result in results):
        yield f"**Reused** from an earlier run with the same inputs: {reused:,}."
    if retried := sum(bool(result.facts.get("retries")) for result in results):
        yield f"**Retried** after an infrastructure error: {retried:,}."


def _suite_table(results: Sequence[Result]) -> str:
    lines = [f"| Suite | {' | '.join(OUTCOMES)} | Ran on |", "|---" + "|--:" * 4 + "|---|"]
    suites = sorted(by_suite(results).items(), key=lambda suite: verdict(suite[1]) == "passed")
    rows = suites[:_SUITES]
    if rest := suites[_SUITES:]:
        rows.append((f"{len(rest):,} more suites", [result for _, members in rest for result in members]))
    for name, members in rows:
        tally = counts(members)
        cells = [inline(name, 80), *(str(tally[outcome]) for outcome in OUTCOMES), inline(ran_on(members), 200)]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _tallied(title: str, reasons: dict[str, int]) -> Iterator[str]:
    if reasons:
        lines = [f"- {times:,}: {inline(reason, 200)}" for reason, times in list(reasons.items())[:_REASONS]]
        more = ["- more, for other reasons"] * (len(reasons) > _REASONS)
        yield "\n".join([f"**{title}**", "", *lines, *more])
