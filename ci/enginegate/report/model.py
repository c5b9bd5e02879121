"""Results, and the one place where they become counts and a verdict."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Outcome = Literal["passed", "failed", "errored", "skipped"]
OUTCOMES: tuple[Outcome, ...] = ("passed", "failed", "errored", "skipped")
Verdict = Literal["passed", "failed", "inconclusive"]


@dataclass(frozen=True, kw_only=True)
class Result:
    suite: str
    name: str
    outcome: Outcome
    classname: str = ""
    seconds: float = 0.0
    message: str = ""
    """Why it did not pass."""
    output: str = ""
    facts: dict[str, Any] = field(default_factory=dict)
    """For our own checks: case, backend, device, emulated, findings and repeat."""


def problem(suite: str, name: str, message: str) -> Result:
    """Something that was not a test but must not read as a pass."""
    return Result(suite=suite, classname=suite, name=name, outcome="errored", message=message)


def counts(results: Sequence[Result]) -> dict[str, int]:
    tally = Counter(result.outcome for result in results)
    return {"tests": len(results)} | {outcome: tally[outcome] for outcome in OUTCOMES}


def verdict(results: Sequence[Result]) -> Verdict:
    tally = counts(results)
    if tally["failed"]:
        return "failed"
    return "passed" if tally["passed"] and not tally["errored"] else "inconclusive"


def by_suite(results: Sequence[Result]) -> dict[str, list[Result]]:
    suites: dict[str, list[Result]] = {}
    for result in results:
        suites.setdefault(result.suite, []).append(result)
    return suites


def ran_on(results: Sequence[Result]) -> str:
    """The backends and devices behind these results, and what was emulated."""
    places = dict.fromkeys(f"{r.facts['backend']} on {r.facts['device']}" for r in results if r.facts.get("device"))
    emulated = dict.fromkeys(what for result in results for what in result.facts.get("emulated", ()))
    return ", ".join(places) + (f" (emulated: {'; '.join(emulated)})" if emulated else "")


def by_cause(results: Sequence[Result]) -> dict[str, list[Result]]:
    """Failures and errors, grouped so that one cause is told once."""
    causes: dict[str, list[Result]] = {}
    for result in results:
        if result.outcome in ("failed", "errored"):
            causes.setdefault(result.message, []).append(result)
    return causes
