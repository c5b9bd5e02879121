"""Results, and the one place where they become counts and a verdict."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

Outcome = Literal["passed", "failed", "errored", "skipped"]
OUTCOMES: tuple[Outcome, ...] = ("passed", "failed", "errored", "skipped")
RED: tuple[Outcome, ...] = ("failed", "errored")
RunVerdict = Literal["passed", "failed", "inconclusive"]


class Facts(TypedDict, total=False):
    """What enginegate knows of one of its own checks. docs/reports.md describes each fact.

    This is a typed dict because reports store it as JSON, and a merge must pass on facts that it does not know.
    """

    # Known from the plan.
    case: str
    model: str
    configuration: str
    backend: str
    repeat: str
    # Measured while the check ran.
    run: str
    started: float
    lane: int
    logs: list[str]
    retries: list[str]
    device: str | None
    emulated: list[str]
    reference_dtype: str
    seed: int
    revision: str | None
    stages: dict[str, float]
    engine_seconds: float
    generated_tokens: int
    gpu_used_gb: list[float]
    longest_prompt: int
    findings: list[dict[str, Any]]
    speed: list[dict[str, Any]]
    divergence: dict[str, Any]
    in_flight: dict[str, Any]
    imported: dict[str, str]
    # These help to decide the run's verdict.
    unexercised: list[str]
    after_failure: bool
    waiver: str
    set_aside: bool
    shard_missing: bool
    # Where a result came from, if not from this start of the run.
    reused: str
    resumed: bool


@dataclass(frozen=True, kw_only=True)
class Result:
    """The outcome of one check, or of a test in another producer's report."""

    suite: str
    name: str
    outcome: Outcome
    classname: str = ""
    seconds: float = 0.0
    message: str = ""
    """Why it did not pass."""
    output: str = ""
    facts: Facts = field(default_factory=Facts)


def problem(suite: str, name: str, message: str) -> Result:
    """Something that was not a test but must not read as a pass."""
    return Result(suite=suite, classname=suite, name=name, outcome="errored", message=message)


def of_cases(results: Sequence[Result]) -> Sequence[Result]:
    """A test that takes no case says nothing about any engine, so it cannot be all that made a suite green."""
    return [result for result in results if "case" in result.facts] or results


def counts(results: Sequence[Result]) -> dict[str, int]:
    tally = Counter(result.outcome for result in results)
    return {"tests": len(results)} | {outcome: tally[outcome] for outcome in OUTCOMES}


def verdict(results: Sequence[Result]) -> RunVerdict:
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
    pairs = {(result.facts.get("backend"), result.facts.get("device")): None for result in results}
    places = [f"{backend} on {device}" for backend, device in pairs if device]
    emulated = dict.fromkeys(what for result in results for what in result.facts.get("emulated", ()))
    return ", ".join(places) + (f" (emulated: {'; '.join(emulated)})" if emulated else "")


def by_cause(results: Sequence[Result], loosely: bool = False) -> dict[str, list[Result]]:
    """Failures and errors, grouped so that one cause is told once.

    Loosely, two have one cause when their headlines differ only in numbers and in the case's id.
    """
    causes: dict[str, list[Result]] = {}
    for result in results:
        if result.outcome in RED:
            key = result.message
            if loosely:
                line = headline(result).replace(result.facts.get("case") or "\0", "")
                key = result.outcome + re.sub(r"0x[0-9a-f]+|(?<![\w.])\d[\d.]*(e[-+]?\d+)?", "#", line)
            causes.setdefault(key, []).append(result)
    return causes


def headline(result: Result) -> str:
    """The line that says most. pytest marks it with E, a Python traceback ends with it, and the rest start with it."""
    text = result.message or result.output.strip().rpartition("\n")[2]
    if marked := re.search(r"(?m)^E {3,}(\S.*)", text):
        return marked[1][:300]
    lines = text.strip().splitlines() or [f"{result.outcome}, with no message"]
    raised = "Traceback (most recent call last):" in lines[:2] and re.findall(
        r"(?m)^[\w.]+(?:Error|Exception)\b.*", text
    )
    # Every fidelity failure starts alike, and only a trigger tells one defect from another.
    trigger = re.search(r"(?m)^ +trigger: (?!none )(.+)", text)
    return (raised[-1] if raised else lines[0] + (f" Trigger: {trigger[1]}" if trigger else ""))[:300]


def skip_reasons(results: Sequence[Result]) -> dict[str, int]:
    """The commonest first."""
    lines = (result.message.partition("\n")[0][:200] for result in results if result.outcome == "skipped")
    return dict(Counter("no reason given" if line in ("", "skipped") else line for line in lines).most_common())
