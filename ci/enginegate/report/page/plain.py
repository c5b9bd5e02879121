"""What the page says in plain HTML, so that it shows also where a server such as Jenkins lets no script run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape

from enginegate.report.causes import Cause
from enginegate.report.results import Result, counts, ran_on
from enginegate.report.runs import SHORT_COMMIT, RunRecord
from enginegate.report.text import one_line, plural
from enginegate.report.untested import Untested, count_phrase

_CAUSES_SHOWN = 20
_UNTESTED_SHOWN = 200
_ORIGINS_SHOWN = 4
_SUITES_NAMED = 3
_MAX_SUITE_NAME = 80
_MAX_PHRASE = 600
_MAX_COMMAND = 4000


@dataclass
class _Origin:
    """Runs of which the header would say the same, with their results."""

    runs: list[RunRecord] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)


def sentence(results: Sequence[Result], causes: Sequence[Cause], untested: Sequence[Untested]) -> str:
    """The outcome in words, such as "2 of 40 checks failed, from 1 cause. 3 things not tested."."""
    text = _outcome(counts(results))
    if causes:
        text += f', from <a href="#causes">{_counted(len(causes), "cause")}</a>'
    text += "."
    if untested:
        text += f' <a href="#untested">{escape(count_phrase(untested))}</a>.'
    return text


def _outcome(tally: dict[str, int]) -> str:
    if not tally["tests"]:
        return "Nothing ran"
    checks = _counted(tally["tests"], "check")
    if tally["failed"] and tally["errored"]:
        return f"{tally['failed']:,} of {checks} failed and {tally['errored']:,} gave no verdict"
    if tally["failed"]:
        return f"{tally['failed']:,} of {checks} failed"
    if tally["errored"]:
        return f"{tally['errored']:,} of {checks} gave no verdict"
    if tally["skipped"]:
        return f"{tally['passed']:,} of {checks} passed; the rest were skipped"
    return f"{tally['passed']:,} of {checks} passed"


def origins(results: Sequence[Result], runs: Sequence[RunRecord]) -> str:
    """A line for each kind of run, so that no run's device, emulation, tier or commit is said of another."""
    found = _by_origin(results, runs)
    lines = []
    for description, origin in list(found.items())[:_ORIGINS_SHOWN]:
        line = escape(description)
        if len(found) > 1:
            line = f"<b>{escape(_extent(origin))}</b>: {line}"
        if started := [run.started for run in origin.runs if run.started]:
            line += f'<time data-started="{min(started)}"></time>'
        lines.append(f"<li>{line}</li>")
    if rest := list(found.values())[_ORIGINS_SHOWN:]:
        checks = _counted(sum(len(origin.results) for origin in rest), "check")
        lines.append(f"<li><b>{checks}</b> came from runs that differ from these. Each check says where it ran.</li>")
    return "".join(lines)


def _by_origin(results: Sequence[Result], runs: Sequence[RunRecord]) -> dict[str, _Origin]:
    of_run: dict[str, list[Result]] = {run.id: [] for run in runs}
    of_no_run: list[Result] = []
    for result in results:
        of_run.get(result.facts.get("run", ""), of_no_run).append(result)
    found: dict[str, _Origin] = {}
    with_results = [run for run in runs if of_run[run.id]]
    for run in with_results or runs:
        origin = found.setdefault(_description(run, of_run[run.id]), _Origin())
        origin.runs.append(run)
        origin.results += of_run[run.id]
    if of_no_run:
        found[_dotted([ran_on(of_no_run), "no record of a run"])] = _Origin(results=of_no_run)
    return found


def _description(run: RunRecord, results: Sequence[Result]) -> str:
    """Such as "torch on CPU · smoke tier · commit 3931daf01234"."""
    parts = [ran_on(results)]
    if run.tier:
        parts.append(f"{run.tier} tier")
    if not run.commit:
        parts.append("no commit recorded")
    elif run.modified:
        parts.append(f"commit {run.commit[:SHORT_COMMIT]} with changes")
    else:
        parts.append(f"commit {run.commit[:SHORT_COMMIT]}")
    return _dotted(parts)


def _dotted(parts: Sequence[str]) -> str:
    return " · ".join(one_line(part, _MAX_PHRASE) for part in parts if part)


def _extent(origin: _Origin) -> str:
    """Such as "12 checks of fp8, lora"."""
    text = _counted(len(origin.results), "check")
    suites = list(dict.fromkeys(result.suite for result in origin.results))
    if len(suites) > _SUITES_NAMED:
        return f"{text} of {len(suites):,} suites"
    if suites:
        return f"{text} of {', '.join(one_line(suite, _MAX_SUITE_NAME) for suite in suites)}"
    return text


def cause_list(causes: Sequence[Cause]) -> str:
    items = []
    for cause in causes[:_CAUSES_SHOWN]:
        item = f"<b>{escape(cause.headline)}</b><p>{_first_of(cause.members)}</p>"
        if cause.advice:
            item += f"<p>{escape(cause.advice)}</p>"
        if repeat := cause.members[0].facts.get("repeat"):
            item += f"<pre>{escape(repeat[:_MAX_COMMAND])}</pre>"
        items.append(item)
    return _list(items, len(causes))


def untested_list(untested: Sequence[Untested]) -> str:
    items = []
    for one in untested[:_UNTESTED_SHOWN]:
        item = f"<b>{one.kind}</b>: {escape(one_line(one.what, _MAX_PHRASE))}"
        if one.checks:
            item += f"<p>{_first_of(one.checks)}</p>"
        items.append(item)
    return _list(items, len(untested))


def _first_of(checks: Sequence[Result]) -> str:
    name = escape(checks[0].name)
    if len(checks) == 1:
        return name
    return f"{name} and {len(checks) - 1:,} more"


def _list(items: Sequence[str], total: int) -> str:
    """The items, which are HTML and the first of `total`."""
    if not items:
        return "<p>There is nothing to list.</p>"
    if total > len(items):
        items = [*items, f"and {total - len(items):,} more"]
    return f'<ul class="card plain">{"".join(f"<li>{item}</li>" for item in items)}</ul>'


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {plural(count, noun)}"
