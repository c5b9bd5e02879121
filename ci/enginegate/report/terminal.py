"""Progress and the closing table: live on a terminal, plain lines anywhere else."""

import os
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

from enginegate.report.redact import Secrets, redact
from enginegate.report.results import OUTCOMES, Result, by_cause, by_suite, counts, ran_on, skip_reasons, verdict
from enginegate.report.text import inert, printable

_STYLES = {
    "passed": "green",
    "failed": "bold red",
    "errored": "bold yellow",
    "skipped": "dim",
    "inconclusive": "bold yellow",
}
_CAUSES_SHOWN, _REASONS_SHOWN, _SUITES_SHOWN = 20, 5, 40


def shown(text: str) -> str:
    """With no secret, no control character and no line that a CI runner would obey."""
    return inert(printable(redact(text)))


class Terminal:
    def __init__(self, verbose: bool = False) -> None:
        live = sys.stdout.isatty() and not os.environ.get("CI")
        # Bound to the real stdout now, because pytest replaces sys.stdout while tests run.
        self._console = Console(
            file=sys.stdout, markup=False, emoji=False, highlight=False, width=None if live else 160
        )
        columns = (
            SpinnerColumn(),
            BarColumn(20),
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
        self._console.print(shown(text) if isinstance(text, str) else text, style=style, soft_wrap=True)

    def table(self, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
        for heading in headings:
            table.add_column(heading, overflow="fold")
        for row in rows:
            table.add_row(*map(shown, row))
        self._console.print(table)

    def begin(self, total: int) -> None:
        self._progress.reset(self._task, total=total)
        self._progress.start()

    def running(self, name: str) -> None:
        self._progress.update(self._task, description=shown(name))

    def finished(self, result: Result) -> None:
        self._progress.advance(self._task)
        reason = result.message.partition("\n")[0]
        note = f": {reason}" if result.outcome == "skipped" else f"  {result.seconds:.1f} s"
        note = "  reused" if result.facts.get("reused") else note
        self.say(
            Text.assemble((f"{result.outcome:8}", _STYLES[result.outcome]), shown(result.name), (shown(note), "dim"))
        )
        for finding in result.facts.get("findings", ()):
            if (
                finding["outcome"] == "passed"
                and finding["figures"]
                and (self._verbose or finding["gate"] == "benchmark")
            ):
                self.say(f"{'':10}{finding['gate']}: {finding['summary']}", "dim")

    def end(self) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def summarise(self, results: Sequence[Result], out: Path) -> None:
        # Redacted before anything here shortens a text.
        hide = Secrets.here().hide
        results = [
            r if r.outcome == "passed" else replace(r, message=hide(r.message), output=hide(r.output)) for r in results
        ]
        causes = list(by_cause(results).items())
        for message, (first, *others) in causes[:_CAUSES_SHOWN]:
            title = f"{first.outcome}: {first.name}" + (f" and {len(others)} more" if others else "")
            self.say(f"\n{title}", _STYLES[first.outcome])
            self.say(message or first.output[-2000:])
            if repeat := first.facts.get("repeat"):
                self.say(f"Repeat with: {repeat}")
        if len(causes) > _CAUSES_SHOWN:
            self.say(f"\n{len(causes) - _CAUSES_SHOWN} more causes are in the report.")
        for place, (reason, times) in enumerate(list(skip_reasons(results).items())[:_REASONS_SHOWN]):
            self.say("\n" * (not place) + f"{times} skipped: {reason}", "dim")
        suites = list(by_suite(results).items())
        if len(suites) > _SUITES_SHOWN:
            suites.sort(key=lambda suite: verdict(suite[1]) == "passed")
            rest = [result for _, members in suites[_SUITES_SHOWN:] for result in members]
            suites[_SUITES_SHOWN:] = [(f"{len(suites) - _SUITES_SHOWN} more", rest)]
        rows = [
            (
                name,
                *(str(counts(members)[outcome]) for outcome in OUTCOMES),
                f"{sum(r.seconds for r in members):.0f} s",
                ran_on(members),
            )
            for name, members in suites
        ]
        if rows:
            self.table(("suite", *OUTCOMES, "time", "ran on"), rows)
        tally = ", ".join(f"{counts(results)[outcome]} {outcome}" for outcome in OUTCOMES) if results else "nothing ran"
        if reused := sum(bool(result.facts.get("reused")) for result in results):
            tally = tally.replace(" passed", f" passed ({reused} reused)")
        self.say(f"{verdict(results).upper()}: {tally}. The report is in {out}", _STYLES[verdict(results)])
