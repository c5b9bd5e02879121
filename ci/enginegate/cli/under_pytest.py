"""Starts pytest on a plan's suites, in this process."""

import contextlib
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import pytest

from enginegate.errors import InputError
from enginegate.plan.planner import Plan

# The user's pytest configuration and plugins must not change a verdict, or import torch into this process.
_ENVIRONMENT = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}
_OPTIONS = (
    *("-c", os.devnull, "-p", "no:cacheprovider", "--import-mode=importlib", "--strict-markers"),
    *("--capture=sys", "--tb=short", "--color=no", "--continue-on-collection-errors"),
)


def run_pytest(plan: Plan, plugins: Sequence[object], keyword: str | None) -> str | None:
    """Returns why it stopped early, if it did."""
    folders = [str(folder.resolve()) for folder in plan.suites.values()]
    root = os.path.commonpath([folder.resolve().parent for folder in plan.suites.values()])
    options = [*_OPTIONS, f"--rootdir={root}", f"--confcutdir={root}", *(["-k", keyword] if keyword else [])]
    said = io.StringIO()
    with mock.patch.dict(os.environ, _ENVIRONMENT), contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        try:
            code = pytest.main([*options, *folders], plugins=list(plugins))
        except SystemExit as error:
            return f"the run stopped early: a suite's code called sys.exit({error.code!r})"
        finally:
            _forget([*folders, f"{root}/conftest.py"])
    if code == pytest.ExitCode.USAGE_ERROR:
        raise InputError(said.getvalue().rpartition("ERROR: ")[2].strip())
    if code in (pytest.ExitCode.INTERNAL_ERROR, pytest.ExitCode.INTERRUPTED):
        return f"the run stopped early:\n{said.getvalue()[-4000:]}"
    return None


def _forget(places: Sequence[str]) -> None:
    """pytest would take a later run's test file of the same name for the module that it has already imported."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.startswith(tuple(places)) and any(map(Path(file).is_relative_to, places)):
            del sys.modules[name]
