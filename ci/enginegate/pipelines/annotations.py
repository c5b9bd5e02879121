"""A report as GitHub Actions shows it: a step summary, and annotations."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from enginegate.errors import InputError
from enginegate.report.model import Result, by_cause
from enginegate.report.redact import redact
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
