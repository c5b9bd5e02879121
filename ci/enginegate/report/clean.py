"""What every result goes through before it is written: redacted, bounded, and named apart from the rest."""

import functools
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import pydantic_core

from enginegate.report.redact import Secrets
from enginegate.report.results import Result
from enginegate.report.text import one_line, printable

MAX_NAME = 1000
MAX_FACTS = 64_000
MAX_IN_FLIGHT = 2_000_000
"""The requests that killed an engine have room of their own: two of the nightly tier's longest prompts take 0.4 MB."""


def _texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _finding(value: Any) -> bool:
    try:
        return isinstance(value["gate"] + value["outcome"] + value["summary"], str) and isinstance(
            value["figures"], dict
        )
    except (KeyError, TypeError):
        return False


_TEXT_FACTS = ("case", "run", "backend", "device", "repeat", "model", "configuration", "waiver")
_SHAPES: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("emulated", "logs", "retries"), _texts),
    "started": lambda value: isinstance(value, int | float) and 0 <= value < 1e11,
    "findings": lambda value: isinstance(value, list) and all(map(_finding, value)),
}


def well_formed(facts: dict[str, Any]) -> dict[str, Any]:
    """Facts from a file may have been edited. Those that the writers depend on must have the right type."""
    wrong = [key for key in _TEXT_FACTS if (value := facts.get(key)) is not None and not isinstance(value, str)]
    wrong += [key for key, fits in _SHAPES.items() if key in facts and not fits(facts[key])]
    return {key: value for key, value in facts.items() if key not in wrong} if wrong else facts


def cleaned(results: Sequence[Result]) -> list[Result]:
    secrets = Secrets.here()
    name = functools.lru_cache(lambda text: one_line(secrets.hide(text), MAX_NAME))
    return list(_unique([_clean(result, secrets, name) for result in results]))


def as_json(record: dict[str, Any]) -> str:
    """Of cleaned data. pydantic's encoder is far quicker, but only json's keeps to ASCII, which is safe anywhere."""
    line = pydantic_core.to_json(record).decode()
    return line if line.isascii() else json.dumps(record, separators=(",", ":"))


def _clean(result: Result, secrets: Secrets, name: Callable[[str], str]) -> Result:
    return Result(
        suite=name(result.suite) or "(unnamed)",
        classname=name(result.classname),
        name=name(result.name) or "(unnamed)",
        outcome=result.outcome,
        seconds=result.seconds,
        message=printable(secrets.hide(result.message)).strip() if result.message else "",
        output=printable(secrets.hide(result.output)),
        facts=_clean_facts(result.facts, secrets) if result.facts else {},
    )


def _clean_facts(facts: dict[str, Any], secrets: Secrets) -> dict[str, Any]:
    try:
        dumped = pydantic_core.to_json(facts).decode()
    except pydantic_core.PydanticSerializationError:  # half a surrogate pair, from bytes that were not UTF-8
        dumped = json.dumps(secrets.hide(facts), ensure_ascii=False, default=str).encode(errors="replace").decode()
        facts = json.loads(dumped)
    if "NaN" in dumped or "Infinity" in dumped:
        facts = json.loads(dumped, parse_constant=str)  # JSON has no such numbers
    if secrets.may_be_in(dumped):
        facts = secrets.hide(facts)
    if len(dumped) > MAX_FACTS:
        sizes = {key: len(json.dumps({key: value})) for key, value in facts.items()}
        room, kept = MAX_FACTS, set()
        if sizes.pop("in_flight", 0) <= MAX_IN_FLIGHT:
            kept.add("in_flight")
        for key in sorted(sizes, key=sizes.__getitem__):
            if (room := room - sizes[key]) >= 0:
                kept.add(key)
        facts = {key: value for key, value in facts.items() if key in kept}
    return facts


def _unique(results: Sequence[Result]) -> Iterator[Result]:
    """GitLab silently keeps only one of several cases with the same class and name."""
    taken = {(result.classname, result.name) for result in results}
    seen: Counter[tuple[str, str]] = Counter()
    for result in results:
        key = (result.classname, result.name)
        seen[key] += 1
        if seen[key] > 1:
            while (result.classname, name := f"{result.name[: MAX_NAME - 12]} ({seen[key]})") in taken:
                seen[key] += 1
            taken.add((result.classname, name))
            result = replace(result, name=name)
        yield result
