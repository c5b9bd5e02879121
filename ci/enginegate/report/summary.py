"""Reads a summary.json back into results."""

import json
from pathlib import Path
from typing import Any, cast

from pydantic import BaseModel, Field, JsonValue, NonNegativeFloat, ValidationError

from enginegate.errors import InputError
from enginegate.plan.records import dotted, problems
from enginegate.report.files import SCHEMA
from enginegate.report.results import Facts, Outcome, Result

_FIX = "Give the --out folder of a run, or the summary.json in it."


class _Finding(BaseModel):
    """What `compare` needs of one gate's finding."""

    gate: str
    summary: str = ""
    figures: dict[str, float] = Field(default_factory=dict)
    details: tuple[str, ...] = ()


class _Facts(BaseModel):
    """The facts that `compare` and `baseline` need."""

    case: str | None = None
    model: str | None = None
    configuration: str | None = None
    backend: str = ""
    device: str | None = None
    emulated: tuple[str, ...] = ()
    findings: tuple[_Finding, ...] = ()
    engine_seconds: NonNegativeFloat | None = None
    generated_tokens: NonNegativeFloat | None = None
    speed: JsonValue = None


class _Check(_Facts):
    """One entry of `cases`, in which a result's fields stand beside its facts."""

    suite: str
    classname: str = ""
    name: str
    outcome: Outcome
    seconds: NonNegativeFloat = 0
    message: str = ""


class _Summary(BaseModel):
    """The part of summary.json that holds the results."""

    cases: list[_Check]


def read_summary(path: Path) -> list[Result]:
    """The results in a summary.json, or in the folder that holds one.

    Each has exactly the facts of `_Facts`. One that the file lacks has its default there, which may be None.
    """
    file = path / "summary.json" if path.is_dir() else path
    try:
        checks = _Summary.model_validate(_read_json(file)).cases
    except ValidationError as error:
        keys, message = next(problems(error))
        raise InputError(f"{file}: {dotted(keys)}: {message}") from None
    fact_names = set(_Facts.model_fields)
    results = []
    for check in checks:
        facts = cast(Facts, check.model_dump(include=fact_names))
        results.append(Result(**check.model_dump(exclude=fact_names), facts=facts))
    return results


def _read_json(file: Path) -> dict[str, Any]:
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
    return data
