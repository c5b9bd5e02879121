"""The format of a suite.yaml with `kind: native`."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, model_validator

from enginegate.plan.machine import NO_NEEDS, Needs
from enginegate.plan.records import Record, one_of
from enginegate.plan.schema import DEFAULT_TIMEOUT, FORMAT_VERSION, Names, SuiteKind, Tier, Version, file_safe
from enginegate.plan.settings import Positive


def _argument_list(value: Any) -> Any:
    if isinstance(value, str):
        raise ValueError("a command is a list of arguments, and no shell reads it: write `- [program, argument]`")
    if isinstance(value, list) and any(isinstance(argument, dict) for argument in value):
        raise ValueError('YAML reads a bare {name} as a mapping: put the argument in quotes, as in "{python}"')
    return value


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return text


def _one_group(text: str) -> str:
    if re.compile(text).groups != 1:
        raise ValueError("put one pair of parentheses around the number")
    return text


Arguments = Annotated[tuple[str, ...], BeforeValidator(_argument_list), Field(min_length=1)]
Pattern = Annotated[str, AfterValidator(_pattern)]


class Feature(Record):
    """Something that only some checkouts have."""

    path: str
    """A glob in the checkout."""
    otherwise: str
    """Why the steps that need it are left out."""
    lines: Names = ()
    """The TensorRT-LLM lines that have it, for planning with no checkout."""


class Ctest(Record):
    folder: str
    include: str = ""
    exclude: str = ""


class Gtest(Record):
    program: str
    filter: str = ""
    arguments: Annotated[tuple[str, ...], BeforeValidator(_argument_list)] = ()


class Step(Record):
    name: Annotated[str, AfterValidator(file_safe)]
    commands: Annotated[tuple[Arguments, ...], BeforeValidator(_argument_list)] = ()
    ctest: Ctest | None = None
    gtest: Gtest | None = None
    after: Names = ()
    """Earlier steps that must have passed."""
    only_with: Names = ()
    """Features."""
    tier: Annotated[Tier, BeforeValidator(one_of(Tier, "tier", {}))] = "smoke"
    needs: Needs = NO_NEEDS
    ranks: Positive | None = None
    """Starts the step under mpirun."""
    env: dict[str, str] = Field(default_factory=dict)
    timeout: PositiveFloat | None = None
    makes: dict[str, str] = Field(default_factory=dict)
    """A glob for each file that the step must write. Later steps have the file as a placeholder."""
    figures: dict[str, Annotated[Pattern, AfterValidator(_one_group)]] = Field(default_factory=dict)
    """What a benchmark must print."""
    fails_on: Pattern | None = None
    """Output that fails the step whatever its exit status."""

    @model_validator(mode="after")
    def _one_action(self) -> "Step":
        if sum(map(bool, (self.commands, self.ctest, self.gtest))) != 1:
            raise ValueError("give one of `commands`, `ctest` and `gtest`")
        if self.ctest and self.ranks:
            raise ValueError("ctest does not run under mpirun: name the test program under `gtest`")
        if not self.commands and (self.makes or self.figures):
            raise ValueError("`makes` and `figures` go with `commands`")
        return self

    @property
    def builds(self) -> bool:
        """It is neither a test nor a benchmark."""
        return bool(self.commands) and not self.figures


class NativeFile(Record):
    version: Version = FORMAT_VERSION
    kind: SuiteKind
    description: str = ""
    timeout: PositiveFloat = DEFAULT_TIMEOUT
    checkout: Names = ()
    """Paths that every checkout has."""
    variables: dict[str, str | None] = Field(default_factory=dict)
    features: dict[str, Feature] = Field(default_factory=dict)
    steps: Annotated[tuple[Step, ...], Field(min_length=1)]
