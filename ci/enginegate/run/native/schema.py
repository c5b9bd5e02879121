"""The format of a suite.yaml with `kind: native`, its `{name}` placeholders, and how it is read."""

import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, model_validator

from enginegate.errors import InputError, unknown
from enginegate.plan.files import YamlFile
from enginegate.plan.machine import NO_NEEDS, Needs
from enginegate.plan.records import KeyPath, Record, VariableValue, one_of
from enginegate.plan.schema import DEFAULT_TIMEOUT, FORMAT_VERSION, Names, SuiteKind, Tier, Version, file_safe
from enginegate.plan.settings import Positive

PLACEHOLDER = re.compile(r"\{([A-Za-z_][\w-]*)\}")
BUILT_IN = ("source", "python", "jobs", "models_root")
"""The variables that every native suite has."""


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
    """Runs ctest in a CMake build folder. `include` and `exclude` are regular expressions on the names of tests."""

    folder: str
    include: str = ""
    exclude: str = ""


class Gtest(Record):
    """Runs one GoogleTest program. `filter` is its --gtest_filter."""

    program: str
    filter: str = ""
    arguments: Annotated[tuple[str, ...], BeforeValidator(_argument_list)] = ()


class NativeStep(Record):
    """A build, a set of tests or a benchmark. Give one of `commands`, `ctest` and `gtest`."""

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
    env: dict[str, VariableValue] = Field(default_factory=dict)
    timeout: PositiveFloat | None = None
    makes: dict[str, str] = Field(default_factory=dict)
    """A glob for each file that the step must write. Later steps have the file as a placeholder."""
    figures: dict[str, Annotated[Pattern, AfterValidator(_one_group)]] = Field(default_factory=dict)
    """What a benchmark must print."""
    fails_on: Pattern | None = None
    """Output that fails the step whatever its exit status."""

    @model_validator(mode="after")
    def _one_action(self) -> "NativeStep":
        actions = [action for action in (self.commands, self.ctest, self.gtest) if action]
        if len(actions) != 1:
            raise ValueError("give one of `commands`, `ctest` and `gtest`")
        if self.ctest and self.ranks:
            raise ValueError("ctest does not run under mpirun: name the test program under `gtest`")
        if not self.commands and (self.makes or self.figures):
            raise ValueError("`makes` and `figures` go with `commands`")
        return self

    @property
    def builds(self) -> bool:
        """Whether the step is a build, and so neither a test nor a benchmark."""
        return bool(self.commands) and not self.figures


class NativeFile(Record):
    """A suite.yaml with `kind: native`: the steps that build and test a source checkout, in order."""

    version: Version = FORMAT_VERSION
    kind: SuiteKind
    description: str = ""
    timeout: PositiveFloat = DEFAULT_TIMEOUT
    checkout: Names = ()
    """Paths that every checkout has."""
    variables: dict[str, str | None] = Field(default_factory=dict)
    features: dict[str, Feature] = Field(default_factory=dict)
    steps: Annotated[tuple[NativeStep, ...], Field(min_length=1)]


def read_native(folder: Path) -> NativeFile:
    """Read the suite in `folder`, and check every name in it that refers to a variable, a feature or a step."""
    file = YamlFile.read(folder / "suite.yaml")
    spec = file.parse(NativeFile)
    _check_variables(file, spec)
    _check_steps(file, spec)
    return spec


def _check_variables(file: YamlFile, spec: NativeFile) -> None:
    earlier = set(BUILT_IN)
    for name, default in spec.variables.items():
        keys = ("variables", name)
        if name in BUILT_IN:
            raise file.error(keys, "this variable is built in. Change it with --set.")
        _require_known(file, keys, "placeholder", PLACEHOLDER.findall(default or ""), earlier)
        earlier.add(name)


def _check_steps(file: YamlFile, spec: NativeFile) -> None:
    variables = {*BUILT_IN, *spec.variables}
    made: dict[str, set[str]] = {}  # for each step so far, the files that it and the steps before it make
    for index, step in enumerate(spec.steps):
        keys = ("steps", index)
        if step.name in made:
            raise file.error((*keys, "name"), f"an earlier step is also named '{step.name}'")
        _require_known(file, (*keys, "after"), "earlier step", step.after, made)
        _require_known(file, (*keys, "only_with"), "feature", step.only_with, spec.features)
        inherited = {name for earlier in step.after for name in made[earlier]}
        for key, value in step.model_dump(include={"commands", "ctest", "gtest", "env", "makes"}).items():
            names = [name for text in _texts(value) for name in PLACEHOLDER.findall(text)]
            _require_known(file, (*keys, key), "placeholder", names, variables | inherited)
        made[step.name] = inherited | set(step.makes)


def _require_known(file: YamlFile, keys: KeyPath, kind: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise file.error(keys, unknown(kind, name, known))


def _texts(value: Any) -> Iterator[str]:
    """Every string within nested mappings and lists."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts(list(value.values()))
    elif value:
        for part in value:
            yield from _texts(part)


def resolve(declared: Mapping[str, str | None], given: Mapping[str, str], source: Path) -> dict[str, str]:
    """Every variable's value, from `--set` (`given`) or else its default. Each may name those before it."""
    values = {"source": str(source)}
    defaults = {
        "python": sys.executable,
        "jobs": str(len(os.sched_getaffinity(0))),
        "models_root": os.environ.get("LLM_MODELS_ROOT", ""),
        **declared,
    }
    for name in given:
        if name not in defaults:
            raise InputError(f"--set: {unknown('variable', name, defaults)}")
    for name, default in defaults.items():
        text = given.get(name, default or "")
        # A shell leaves the ~ of `--set name=~/folder` alone.
        if text.startswith("~/"):
            text = str(Path(text).expanduser())
        values[name] = fill(text, values)
    return values


def fill(text: str, values: Mapping[str, str]) -> str:
    """Replace each `{name}`. One with no value yet, such as a file that an earlier step will make, stays as it is."""
    return PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), text)


def fill_arguments(arguments: Iterable[str], values: Mapping[str, str]) -> list[str]:
    """Fill each argument. One that names an empty variable is dropped, which is how `--flag={name}` is optional."""
    return [
        fill(argument, values)
        for argument in arguments
        if all(values.get(name) != "" for name in PLACEHOLDER.findall(argument))
    ]
