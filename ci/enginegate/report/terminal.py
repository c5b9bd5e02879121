"""Progress and the closing table: live on a terminal, plain lines anywhere else."""

import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rich import box
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
)
from rich.table import Table
from rich.text import Text

from enginegate.plan.clipping import clipped_to_end
from enginegate.report.causes import causes_of
from enginegate.report.redact import Secrets, redact
from enginegate.report.results import OUTCOMES, Result, by_suite, counts, ran_on, verdict
from enginegate.report.runs import RunRecord
from enginegate.report.text import inert, printable
from enginegate.report.untested import Untested, count_phrase, not_tested, without_phrase

_STYLES = {
    "passed": "green",
    "failed": "bold red",
    "errored": "bold yellow",
    "skipped": "dim",
    "inconclusive": "bold yellow",
}
_CAUSES_SHOWN = 20
_UNTESTED_SHOWN = 20
_SUITES_SHOWN = 40
_OUTPUT_SHOWN = 2000
"""The last characters of the output, which stand in for a missing message."""
_LOG_WIDTH = 160
"""The columns of a table where there is no live terminal."""
_BAR_WIDTH = 20


def shown(text: str) -> str:
    """The text with no secret, no control character and no line that a CI runner would obey."""
    return inert(printable(redact(text)))


class Terminal:
    """Prints a command's lines, tables and progress, each made safe by `shown`."""

    def __init__(self, verbose: bool = False) -> None:
        live = sys.stdout.isatty() and not os.environ.get("CI")
        # Bound to the real stdout now, because pytest replaces sys.stdout while tests run.
        self._console = Console(
            file=sys.stdout, markup=False, emoji=False, highlight=False, width=None if live else _LOG_WIDTH
        )
        columns = (
            SpinnerColumn(),
            BarColumn(_BAR_WIDTH),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
        )
        self._progress = Progress(
            *columns,
            console=self._console,
            transient=True,
            disable=not live,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._progress.add_task("")
        self._verbose = verbose

    def say(self, text: str | Text, style: str = "") -> None:
        """Print a line. A styled `Text` is printed as it is, so its parts must have been through `shown`."""
        if isinstance(text, str):
            text = shown(text)
        self._console.print(text, style=style, soft_wrap=True)

    def table(self, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
        for heading in headings:
            table.add_column(heading, overflow="fold")
        for row in rows:
            table.add_row(*map(shown, row))
        self._console.print(table)

    def begin(self, total: int) -> None:
        """Start the progress bar, for this many checks."""
        self._progress.reset(self._task, total=total)
        self._progress.start()

    def running(self, name: str) -> None:
        self._progress.update(self._task, description=shown(name))

    def finished(self, result: Result) -> None:
        """Print a check's line, and the figures of its passed gates: a benchmark's, or all if verbose."""
        self._progress.advance(self._task)
        outcome = (f"{result.outcome:8}", _STYLES[result.outcome])
        if result.facts.get("not_judged"):
            outcome = ("recorded ", "dim")
        note = (shown(_note(result)), "dim")
        self.say(Text.assemble(outcome, shown(result.name), note))
        for finding in result.facts.get("findings", ()):
            has_figures = finding["outcome"] == "passed" and finding["figures"]
            if has_figures and (self._verbose or finding["gate"] == "benchmark"):
                self.say(f"{'':10}{finding['gate']}: {finding['summary']}", "dim")

    def end(self) -> None:
        """Remove the progress bar."""
        if not self._progress.disable:
            self._progress.stop()

    def summarise(self, results: Sequence[Result], out: Path, runs: Sequence[RunRecord] = ()) -> None:
        """Print the causes of failures, what was not tested, the table of suites and the verdict."""
        results = _redacted(results)  # before anything here shortens a text
        untested = not_tested(results, runs)
        self._say_causes(results)
        self._say_untested(untested)
        if rows := _suite_rows(results):
            self.table(("suite", *OUTCOMES, "time", "ran on"), rows)
        overall = verdict(results)
        totals = "; ".join(filter(None, (_totals(results), count_phrase(untested))))
        self.say(f"{overall.upper()}{without_phrase(results)}: {totals}. The report is in {out}", _STYLES[overall])

    def summarise_recording(self, results: Sequence[Result], file: Path) -> None:
        """Print what has gone wrong so far, and how to get a verdict on the rest."""
        settled = _redacted([result for result in results if not result.facts.get("not_judged")])
        waiting = sum("case" in result.facts for result in results if result.facts.get("not_judged"))
        self._say_causes(settled)
        totals = f"{waiting} recorded"
        if settled:
            totals += f", {_totals(settled)}"
        command = shlex.join(["enginegate", "judge", str(file)])
        if verdict(results) == "failed":
            self.say(f"FAILED, and the rest is NOT JUDGED: {totals}. Next: {command}", _STYLES["failed"])
        else:
            self.say(f"NOT JUDGED: {totals}. Next: {command}", _STYLES["inconclusive"])

    def _say_causes(self, results: Sequence[Result]) -> None:
        causes = causes_of(results)
        for cause in causes[:_CAUSES_SHOWN]:
            first = cause.members[0]
            self.say(f"\n{first.outcome}: {cause.title}", _STYLES[first.outcome])
            self.say(first.message or clipped_to_end(first.output, _OUTPUT_SHOWN))
            for line in [*cause.suspects_beyond(first.message), *cause.epilogue]:
                self.say(line)
        if len(causes) > _CAUSES_SHOWN:
            self.say(f"\n{len(causes) - _CAUSES_SHOWN} more causes are in the report.")

    def _say_untested(self, untested: Sequence[Untested]) -> None:
        if not untested:
            return
        self.say("\nNot tested:", "bold yellow")
        for one in untested[:_UNTESTED_SHOWN]:
            self.say(f"  {one}")
        if len(untested) > _UNTESTED_SHOWN:
            self.say(f"  and {len(untested) - _UNTESTED_SHOWN:,} more, which the report lists")


def _note(result: Result) -> str:
    """What follows a finished check's name."""
    if result.facts.get("reused"):
        return "  reused"
    if result.outcome == "skipped":
        reason = result.message.partition("\n")[0]
        return f": {reason}"
    return f"  {result.seconds:.1f} s"


def _redacted(results: Sequence[Result]) -> list[Result]:
    """Passed results stay as they are, since the summary shows none of their text."""
    hide = Secrets.here().hide
    redacted = []
    for result in results:
        if result.outcome != "passed":
            result = replace(result, message=hide(result.message), output=hide(result.output))
        redacted.append(result)
    return redacted


def _suite_rows(results: Sequence[Result]) -> list[Sequence[str]]:
    """A row for each suite. Of too many, those that did not pass come first, and the last row sums up the rest."""
    suites = list(by_suite(results).items())
    if len(suites) > _SUITES_SHOWN:
        suites.sort(key=lambda suite: verdict(suite[1]) == "passed")
        rest = [result for _, members in suites[_SUITES_SHOWN:] for result in members]
        suites[_SUITES_SHOWN:] = [(f"{len(suites) - _SUITES_SHOWN} more", rest)]
    rows: list[Sequence[str]] = []
    for name, members in suites:
        tally = counts(members)
        numbers = [str(tally[outcome]) for outcome in OUTCOMES]
        seconds = sum(result.seconds for result in members)
        rows.append((name, *numbers, f"{seconds:.0f} s", ran_on(members)))
    return rows


def _totals(results: Sequence[Result]) -> str:
    if not results:
        return "nothing ran"
    tally = counts(results)
    text = ", ".join(f"{tally[outcome]} {outcome}" for outcome in OUTCOMES)
    if reused := sum(bool(result.facts.get("reused")) for result in results):
        text = text.replace(" passed", f" passed ({reused} reused)")
    return text
