"""Reads a native suite.yaml, and checks every name that it refers to."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from enginegate.errors import unknown
from enginegate.native.schema import NativeFile
from enginegate.native.variables import BUILT_IN, PLACEHOLDER
from enginegate.plan.records import KeyPath
from enginegate.plan.yamlfile import YamlFile


def read_native(folder: Path) -> NativeFile:
    file = YamlFile.read(folder / "suite.yaml")
    spec = file.parse(NativeFile)

    def require(kind: str, names: Iterable[str], known: Collection[str], keys: KeyPath) -> None:
        for name in names:
            if name not in known:
                raise file.error(keys, unknown(kind, name, known))

    variables = set(BUILT_IN)
    for name, default in spec.variables.items():
        if name in BUILT_IN:
            raise file.error(("variables", name), "this variable is built in. Change it with --set.")
        require("placeholder", PLACEHOLDER.findall(default or ""), variables, ("variables", name))
        variables.add(name)
    made: dict[str, set[str]] = {}
    """For each step so far, the files that it and the steps before it make."""
    for index, step in enumerate(spec.steps):
        keys = ("steps", index)
        if step.name in made:
            raise file.error((*keys, "name"), f"an earlier step is also named '{step.name}'")
        require("earlier step", step.after, made, (*keys, "after"))
        require("feature", step.only_with, spec.features, (*keys, "only_with"))
        inherited = {name for earlier in step.after for name in made[earlier]}
        for key, value in step.model_dump(include={"commands", "ctest", "gtest", "env", "makes"}).items():
            names = [name for text in _texts(value) for name in PLACEHOLDER.findall(text)]
            require("placeholder", names, variables | inherited, (*keys, key))
        made[step.name] = inherited | set(step.makes)
    return spec


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif value:
        for part in value.values() if isinstance(value, dict) else value:
            yield from _texts(part)
