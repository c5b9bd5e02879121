"""Placeholders: `{name}` in an argument, a path or a variable."""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from enginegate.errors import InputError, unknown

PLACEHOLDER = re.compile(r"\{([A-Za-z_][\w-]*)\}")
BUILT_IN = ("source", "python", "jobs", "models_root")


def resolve(declared: Mapping[str, str | None], given: Mapping[str, str], source: Path) -> dict[str, str]:
    """Every variable's value. Each may name those before it."""
    values = {"source": str(source)}
    defaults = {
        "python": sys.executable,
        "jobs": str(len(os.sched_getaffinity(0))),
        "models_root": os.environ.get("LLM_MODELS_ROOT", ""),
        **declared,
    }
    for name in given.keys() - defaults.keys():
        raise InputError(f"--set: {unknown('variable', name, defaults)}")
    for name, default in defaults.items():
        text = given.get(name, default or "")
        # A shell leaves the ~ of `--set name=~/folder` alone.
        values[name] = fill(str(Path(text).expanduser()) if text.startswith("~/") else text, values)
    return values


def fill(text: str, values: Mapping[str, str]) -> str:
    """A placeholder with no value yet, such as a file that an earlier step will make, stays as it is."""
    return PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), text)


def fill_arguments(arguments: Iterable[str], values: Mapping[str, str]) -> list[str]:
    """An argument that names an empty variable is dropped, which is how `--flag={name}` is optional."""
    return [
        fill(argument, values)
        for argument in arguments
        if all(values.get(name) != "" for name in PLACEHOLDER.findall(argument))
    ]
