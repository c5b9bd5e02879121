"""The functions that the controller calls in an engine worker, and the one engine that they share."""

import contextlib
import gc
import io
import pkgutil
import runpy
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytest

from enginegate.backends.base import Backend, Engine

_engine: Engine | None = None


def build(entry: str, arguments: tuple[object, ...], *request: Any) -> None:
    _backend(entry, arguments).build(*request)


def load(entry: str, arguments: tuple[object, ...], *request: Any) -> None:
    global _engine
    unload()
    _engine = _backend(entry, arguments).load(*request)


def unload() -> None:
    global _engine
    if _engine is not None:
        _engine.close()
        _engine = None
        gc.collect()


def invoke(method: str, *arguments: Any) -> Any:
    return getattr(_engine, method)(*arguments)


def run_test(file: Path, name: str, fixtures: Mapping[str, Any]) -> tuple[str | None, str]:
    """Run an `in_worker` test on the live engine. Returns the text of a failed assertion, and what it printed."""
    test = runpy.run_path(str(file))[name]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            test(engine=_engine, **fixtures)
        except (AssertionError, pytest.fail.Exception):
            return traceback.format_exc(), printed.getvalue()
    return None, printed.getvalue()


def _backend(entry: str, arguments: tuple[object, ...]) -> Backend:
    backend: Backend = pkgutil.resolve_name(entry)(*arguments)
    return backend
