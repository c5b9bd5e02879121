"""Which suites a folder holds, and which of them run unasked. The planner and nox both go by this."""

import re
from pathlib import Path

from enginegate.errors import InputError
from enginegate.plan.files import YamlFile
from enginegate.plan.keys import spelled

_TAKEN_NAMES = ("smoke", "test", "tests", "lint", "report", "pins", "docker-smoke", "Makefile")
"""The make targets and nox sessions that every pipeline has."""
_MISNAMED = re.compile(r"(?i)suites?\.ya?ml(\.txt|\.ya?ml)?")
_TRUE = ("true", "yes", "on", "t", "y", "1", "1.0")
"""What the record of a suite file takes for true."""


def suite_names(folder: Path) -> list[str]:
    """Raises an InputError for a suite that make and nox would pass over."""
    for near in sorted(folder.glob("*/[sS]*")):
        if _MISNAMED.fullmatch(near.name) and not near.with_name("suite.yaml").exists():
            raise InputError(f"{near} would be ignored. Rename it to suite.yaml.")
    names = sorted(path.parent.name for path in folder.glob("*/suite.yaml"))
    for name in names:
        if name in _TAKEN_NAMES:
            raise name_is_taken(folder / name)
    return names


def name_is_taken(suite: Path) -> InputError:
    return InputError(
        f"{suite}: '{suite.name}' is already a make target or a nox session, so `make smoke` would leave suites out. "
        "Rename the folder."
    )


def is_native(suite: Path) -> bool:
    """Whether the suite has `kind: native`. Such a suite has steps in place of cases, so the planner passes over it."""
    return _top_level(suite).get("kind") == "native"


def only_when_named(suite: Path) -> bool:
    """Whether a command that names no suite leaves this one out."""
    keys = _top_level(suite)
    return keys.get("kind") == "native" or keys.get("only_when_named") in _TRUE


def _top_level(suite: Path) -> dict[str, str]:
    data = YamlFile.read(suite / "suite.yaml").data
    if not isinstance(data, dict):
        return {}
    return {spelled(key): spelled(value) for key, value in data.items() if not isinstance(value, list | dict)}
