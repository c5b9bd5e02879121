"""The functions that the controller calls in an engine worker, and the one engine that they share."""

import contextlib
import gc
import io
import pkgutil
import runpy
import traceback
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import psutil
import pytest

from enginegate.backends.base import Backend, Engine
from enginegate.contract import Completion, Output, Piece, Request
from enginegate.launch.this_rank import rank_and_size

_engine: Engine | None = None
_futures: list[Future[Completion]] = []
_stream: Iterator[Piece] = iter(())


def build(entry: str, arguments: tuple[object, ...], *request: Any) -> None:
    _backend(entry, arguments).build(*request)


def load(entry: str, arguments: tuple[object, ...], *request: Any) -> None:
    global _engine
    unload()
    _engine = _backend(entry, arguments).load(*request)


def unload() -> None:
    global _engine, _stream
    if _engine is not None:
        _engine.close()
        _engine, _stream = None, iter(())
        gc.collect()


def invoke(method: str, *arguments: Any) -> Any:
    return getattr(_engine, method)(*arguments)


def submit(requests: Sequence[Request]) -> list[bool]:
    """Start the requests, and say of each whether it had already finished when `submit` returned."""
    finished = []
    for request in requests:
        _futures.append(invoke("submit", request))
        finished.append(_futures[-1].done())
    return finished


def collect() -> list[Completion]:
    """Wait for what was submitted. An error raised in the background becomes that request's."""
    futures, _futures[:] = list(_futures), []
    return [Completion(error=repr(error)) if (error := future.exception()) else future.result() for future in futures]


def open_stream(request: Request) -> None:
    global _stream
    _stream = invoke("stream", request)


def next_piece() -> Piece | None:
    return next(_stream, None)


def results_alive() -> int:
    gc.collect()
    return sum(type(thing) in (Completion, Output) for thing in gc.get_objects())


def identity() -> tuple[int, int, int]:
    """This process's rank in the launch, the world size, and how many processes it has started."""
    return *rank_and_size(), len(psutil.Process().children())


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
