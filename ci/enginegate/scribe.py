"""Writes each start and result to the journal and the terminal."""

from dataclasses import replace
from typing import Protocol

from enginegate.report.journal import Journal
from enginegate.report.model import Result
from enginegate.report.terminal import Terminal


class Listener(Protocol):
    def start(self, check: str, at: float) -> None: ...

    def finish(self, check: str, result: Result, bad_input: bool) -> None: ...


class Scribe:
    def __init__(self, journal: Journal, terminal: Terminal) -> None:
        self.journal, self.terminal = journal, terminal
        self.bad_input = False
        """Some error was the user's own."""

    def start(self, check: str, at: float) -> None:
        self.journal.start(check, at)
        self.terminal.running(self.journal.ledger.planned[check].name)

    def finish(self, check: str, result: Result, bad_input: bool = False) -> None:
        self.bad_input |= bad_input
        self.journal.finish(check, [result])
        for earlier in result.facts.get("retries", ()):
            self.say(f"retried {result.name} after: {earlier.splitlines()[0]}", "yellow")
        self.terminal.finished(result)

    def abandon(self, check: str, why: str) -> None:
        """Make it an error, unless it has finished."""
        ledger = self.journal.ledger
        if check not in ledger.finished:
            state = "cut off" if check in ledger.started else "not run"
            self.finish(check, replace(ledger.planned[check], outcome="errored", message=f"{state}: {why}"))

    def say(self, text: str, style: str = "") -> None:
        self.terminal.say(text, style)
