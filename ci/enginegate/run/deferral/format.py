"""What a recording holds, and how its records become JSON and arrays. `archive` puts them in one file.

The records of `contract.py` and `plan/` are stored under their fields' names. So a new field needs a default, and
renaming one needs a new VERSION. tests/recording has a file of version 1, which must keep opening.
"""

import dataclasses
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict

from enginegate.artifacts.identity import Identity
from enginegate.gates.verdict import Finding
from enginegate.harness.pending import OpenQuestion
from enginegate.plan.case import Case, LeftOut
from enginegate.plan.planner import SetAside
from enginegate.plan.schema import Tier
from enginegate.report.clean import well_formed
from enginegate.report.redact import redact
from enginegate.report.results import Outcome, Result
from enginegate.report.runs import RunRecord

VERSION = 1
Role = Literal["model", "reference", "checkpoint", "adapter"]
_NUMBER_KINDS = "iuf"
"""numpy's letters for the arrays that a recording may hold."""
_WORDS_OF_THE_ENGINE = ("profile", "unreached", "missed", "error")
"""The fields in which a server's own messages are kept, which may repeat a key."""


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True, defer_build=True)


Stored = TypeVar("Stored", bound=_Stored)


@dataclass(frozen=True, kw_only=True)
class Folder:
    """A model, a checkpoint or an adapter that the recording run used."""

    path: str
    """Where it lay on the recording machine."""
    role: Role
    name: str
    """That of the case's model, or the adapter's own."""
    identity: Identity
    needed: bool = True
    """Whether judging reads it. A model that has a reference often is not read."""
    given_path: str | None = None
    """The path as the user wrote it."""
    hub_name: str | None = None
    revision: str | None = None
    in_store: str | None = None
    """Its place under the store's root, if the run made it."""


@dataclass(frozen=True, kw_only=True)
class StoredResult:
    """A `Result`, with no secrets, and with its facts as plain JSON."""

    suite: str
    name: str
    outcome: Outcome
    classname: str
    seconds: float
    message: str
    output: str
    facts: dict[str, Any]

    @classmethod
    def of(cls, result: Result) -> "StoredResult":
        return cls(**redact(dataclasses.asdict(result)))

    def result(self) -> Result:
        return dataclasses.replace(Result(**vars(self)), facts=well_formed(dict(self.facts)))


@dataclass(frozen=True)
class StoredVerdict:
    """A verdict's findings in order, with each question in the place of those that it will give."""

    findings: list[Finding | OpenQuestion]
    required: bool
    """If not, it counts only if it fails."""


class StoredCheck(_Stored):
    """One check, as far as it got without the reference's weights."""

    result: StoredResult
    """Before any waiver, and as if every open question had passed."""
    printed: str = ""
    """What the test itself printed."""
    verdicts: list[StoredVerdict] = []
    """Empty if nothing is left open."""
    reference: Path | None = None
    folders: list[Folder] = []

    @property
    def questions(self) -> list[OpenQuestion]:
        return [one for verdict in self.verdicts for one in verdict.findings if not isinstance(one, Finding)]


class StoredPlan(_Stored):
    """What the results must be set against. Each field is that of `Plan`, or else of `FixturePlugin`."""

    suites: dict[str, str]
    cases: list[Case]
    left_out: list[LeftOut]
    set_aside: list[SetAside]
    partial: list[str]
    passed_over: list[str]
    quantizing: list[str]
    checked: list[str]
    idle_tests: list[str]
    bundled: bool = False
    """In neither of those: whether the suites were the ones that come with enginegate."""


class Manifest(_Stored):
    """The run as a whole."""

    version: int
    run: RunRecord
    command: Literal["run", "check"]
    tier: Tier
    min_checks: int
    plan: StoredPlan
    results: list[StoredResult]
    """As the recording run reported them. The fact `recorded` names the `StoredCheck` that has the rest."""
    stopped: str | None
    """Why the run was cut short, if it was."""
    bad_input: bool
    folders: list[Folder]
    carried: list[str]
    """The paths of those folders whose files are in the recording."""


class Encoder:
    """Turns one record into JSON, in which each array is a span of `arrays`, and each folder is marked as one."""

    def __init__(self) -> None:
        self.arrays = bytearray()
        self.paths: dict[Path, None] = {}

    def encode(self, record: object) -> bytes:
        return json.dumps(self._plain(record), separators=(",", ":")).encode()

    def _plain(self, value: Any) -> Any:
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, np.ndarray):
            return self._array(value)
        if isinstance(value, Path):
            self.paths[value] = None
            return {"$folder": str(value)}
        if isinstance(value, list | tuple):
            return [self._plain(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(value)
        if isinstance(value, Mapping):
            return {key: self._plain(item) for key, item in value.items()}
        if isinstance(value, BaseModel):
            return self._plain(dict(value))
        if dataclasses.is_dataclass(value):
            return {field.name: self._field(value, field.name) for field in dataclasses.fields(value)}
        raise TypeError(f"a recording cannot hold a {type(value).__name__}")

    def _field(self, record: object, name: str) -> Any:
        value = getattr(record, name)
        if name == "processor" and value is not None:
            return {"$processor": True}  # it is code, and the gates need know only that there was one
        if name in ("logits", "context_logits"):
            return None  # they are large, and only the test itself looks at them
        plain = self._plain(value)
        return redact(plain) if plain and name in _WORDS_OF_THE_ENGINE else plain

    def _array(self, array: Any) -> dict[str, Any]:
        if array.dtype.kind not in _NUMBER_KINDS:
            raise TypeError(f"a recording cannot hold an array of {array.dtype}")
        offset = len(self.arrays)
        self.arrays += array.tobytes()
        return {"$array": [array.dtype.str, list(array.shape), offset]}


def decode(kind: type[Stored], text: bytes, arrays: bytes = b"", relocate: Callable[[str], Path] = Path) -> Stored:
    """The record that an `Encoder` wrote, with each folder where `relocate` says. Raises ValueError if it is none."""

    def restore(entry: dict[str, Any]) -> Any:
        match entry:
            case {"$folder": str(path)}:
                return relocate(path)
            case {"$processor": True}:
                return _unknown_processor
            case {"$array": [str(dtype), list(shape), int(offset)]} if np.dtype(dtype).kind in _NUMBER_KINDS:
                return np.frombuffer(arrays, dtype, math.prod(shape), offset).reshape(shape).copy()
        return entry

    try:
        return kind.model_validate(json.loads(text, object_hook=restore))
    except (TypeError, OverflowError, RecursionError) as error:
        raise ValueError(str(error)) from None


def _unknown_processor(*_: object) -> None:
    raise AssertionError("a recorded request is never sent again")
