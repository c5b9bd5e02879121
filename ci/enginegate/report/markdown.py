"""summary.md, short enough for a merge request's comment."""

from collections import Counter
from collections.abc import Iterator, Sequence

from enginegate.report.causes import Cause, causes_of
from enginegate.report.results import OUTCOMES, Result, by_suite, counts, ran_on, verdict
from enginegate.report.runs import SHORT_COMMIT, RunRecord
from enginegate.report.text import inline, printable
from enginegate.report.untested import Untested, count_phrase, not_tested, without_phrase

MAX_BYTES = 60_000
"""GitHub takes 65,536 characters in a comment."""
_SUITES_SHOWN = 30
_CAUSES_SHOWN = 10
_REASONS_SHOWN = 5
_UNTESTED_SHOWN = 30
_MAX_MESSAGE = 1500
_MAX_COMMAND = 1000
_MAX_SUITE_NAME = 80
_MAX_UNTESTED = 400
_MAX_PHRASE = 200
"""The characters of a check's name, a reason, or what a suite ran on."""
_CUT = "There is more in index.html."


def summary_markdown(results: Sequence[Result], runs: Sequence[RunRecord]) -> str:
    """The text of summary.md: as many whole blocks as fit."""
    text = ""
    for block in _blocks(results, runs):
        with_block_and_note = f"{text}{block}\n\n{_CUT}\n"
        if len(with_block_and_note.encode()) > MAX_BYTES:
            return f"{text}{_CUT}\n"
        text += f"{block}\n\n"
    return text.removesuffix("\n")


def _blocks(results: Sequence[Result], runs: Sequence[RunRecord]) -> Iterator[str]:
    untested = not_tested(results, runs)
    heading = "; ".join(filter(None, (verdict(results) + without_phrase(results), count_phrase(untested))))
    yield f"## enginegate: {inline(heading, _MAX_PHRASE)}"
    yield _totals(results, runs)
    if results:
        yield _suite_table(results)
    causes = causes_of(results)
    for cause in causes[:_CAUSES_SHOWN]:
        yield _cause(cause)
    if len(causes) > _CAUSES_SHOWN:
        yield f"{len(causes) - _CAUSES_SHOWN:,} more causes are in index.html."
    if untested:
        yield _untested_list(untested)
    if waivers := Counter(result.facts["waiver"] for result in results if result.facts.get("waiver")):
        yield _reason_list("Waived", dict(waivers.most_common()))
    if notes := Counter(note for run in runs for note in run.waiver_notes):
        yield _reason_list("Waivers to look at", notes)
    if reused := sum(bool(result.facts.get("reused")) for result in results):
        yield f"**Reused** from an earlier run with the same inputs: {reused:,}."
    if retried := sum(bool(result.facts.get("retries")) for result in results):
        yield f"**Retried** after an infrastructure error: {retried:,}."


def _totals(results: Sequence[Result], runs: Sequence[RunRecord]) -> str:
    tally = counts(results)
    sentence = ", ".join(f"{tally[outcome]:,} {outcome}" for outcome in OUTCOMES if tally[outcome]) or "Nothing ran"
    if tiers := dict.fromkeys(run.tier for run in runs if run.tier):
        sentence += f" in the {inline(', '.join(tiers))} tier"
    if commits := dict.fromkeys(run.commit[:SHORT_COMMIT] for run in runs if run.commit):
        sentence += f" at {inline(', '.join(commits))}"
    return f"{sentence}."


def _suite_table(results: Sequence[Result]) -> str:
    """A row for each suite, those that did not pass first."""
    lines = [f"| Suite | {' | '.join(OUTCOMES)} | Ran on |", "|---" + "|--:" * len(OUTCOMES) + "|---|"]
    suites = sorted(by_suite(results).items(), key=lambda suite: verdict(suite[1]) == "passed")
    rows = suites[:_SUITES_SHOWN]
    if rest := suites[_SUITES_SHOWN:]:
        rows.append((f"{len(rest):,} more suites", [result for _, members in rest for result in members]))
    for name, members in rows:
        tally = counts(members)
        numbers = [str(tally[outcome]) for outcome in OUTCOMES]
        cells = [inline(name, _MAX_SUITE_NAME), *numbers, inline(ran_on(members), _MAX_PHRASE)]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _cause(cause: Cause) -> str:
    """The first result of one cause, with its message and what follows that as a code block."""
    first = cause.members[0]
    message = printable(first.message or first.output, _MAX_MESSAGE)
    lines = [*cause.suspects_beyond(message), *cause.epilogue]
    parts = [message, *(printable(line, _MAX_COMMAND) for line in lines)]
    code_block = [f"    {line}" for part in parts for line in part.splitlines()]
    return "\n".join([f"**{first.outcome}**: {inline(cause.title, _MAX_PHRASE)}", "", *code_block]).rstrip()


def _untested_list(untested: Sequence[Untested]) -> str:
    lines = ["**Not tested**", ""]
    lines += [f"- {inline(str(one), _MAX_UNTESTED)}" for one in untested[:_UNTESTED_SHOWN]]
    if len(untested) > _UNTESTED_SHOWN:
        lines.append(f"- and {len(untested) - _UNTESTED_SHOWN:,} more, which summary.json lists")
    return "\n".join(lines)


def _reason_list(title: str, reasons: dict[str, int]) -> str:
    lines = [f"**{title}**", ""]
    for reason, times in list(reasons.items())[:_REASONS_SHOWN]:
        lines.append(f"- {times:,}: {inline(reason, _MAX_PHRASE)}")
    if len(reasons) > _REASONS_SHOWN:
        lines.append("- more, for other reasons")
    return "\n".join(lines)
