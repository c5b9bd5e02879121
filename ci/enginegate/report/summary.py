"""Reads a summary.json back into results."""

import json
from pathlib import Path

from pydantic import BaseModel, Field, JsonValue, NonNegativeFloat, ValidationError

from enginegate.errors import InputError
from enginegate.plan.records import dotted, problems
from enginegate.report.files import SCHEMA
from enginegate.report.results import Outcome, Result

_FIX = "Give the --out folder of a run, or the summary.json in it."


class _Finding(BaseModel):
    gate: str
    summary: str = ""
    figures: dict[str, float] = Field(default_factory=dict)


class _Facts(BaseModel):
    case: str | None = None
    backend: str = ""
    device: str | None = None
    emulated: tuple[str, ...] = ()
    findings: tuple[_Finding, ...] = ()
    engine_seconds: NonNegativeFloat | None = None
    generated_tokens: NonNegativeFloat | None = None
    speed: JsonValue = None


class _Check(_Facts):
    suite: str
    classname: str = ""
    name: str
    outcome: Outcome
    seconds: NonNegativeFloat = 0
    message: str = ""


class _Summary(BaseModel):
    cases: list[_Check]


def read_summary(path: Path) -> list[Result]:
    file = path / "summary.json" if path.is_dir() else path
    try:
        data = json.loads(file.read_bytes())
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}. {_FIX}") from None
    except (ValueError, RecursionError):
        raise InputError(f"{file} is not whole JSON. {_FIX} `enginegate report` makes one from JUnit.") from None
    if not isinstance(data, dict) or not {"schema", "cases"} <= data.keys():
        raise InputError(f"{file} is not a summary of a run. {_FIX}")
    if data["schema"] != SCHEMA:
        raise InputError(f"{file}: this release reads schema {SCHEMA}, not {data['schema']!r}; upgrade enginegate.")
    try:
        checks = _Summary.model_validate(data).cases
    except ValidationError as error:
        keys, message = next(problems(error))
        raise InputError(f"{file}: {dotted(keys)}: {message}") from None
    facts = set(_Facts.model_fields)
    return [Result(**check.model_dump(exclude=facts), facts=check.model_dump(include=facts)) for check in checks]
