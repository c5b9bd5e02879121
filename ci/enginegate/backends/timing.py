"""The functions with which the speed gate times engines inside their worker, where no socket is in the figures."""

import contextlib
import os
import pkgutil
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from enginegate.backends.base import Engine
from enginegate.contract import Completion, Job, Profile, RankReport, Request
from enginegate.errors import SetupError

Loop = Literal["submit", "threads"]
"""How clients reach an engine: through `submit`, or by calling `generate` from several threads."""

_engines: dict[str, Engine] = {}
_CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


@dataclass(frozen=True)
class Burst:
    """Requests that are timed together: as one batch, or shared among a closed loop of clients."""

    requests: tuple[Request, ...]
    clients: int = 0
    loop: Loop = "submit"


@dataclass(frozen=True)
class Timing:
    seconds: float
    latency: float
    """The mean time from sending a request to having its answer."""
    problem: str | None
    """How an answer differed from what was asked for."""


def load(
    side: str, entry: str, arguments: tuple[object, ...], folder: Path, job: Job
) -> tuple[Profile, RankReport, Loop | None]:
    engine = _engines[side] = pkgutil.resolve_name(entry)(*arguments).load(folder, replace(job, timed=True))
    return engine.profile(), engine.report(), loop_of(engine)


def loop_of(engine: Engine) -> Loop | None:
    if engine.thread_safe:
        return "threads"
    return None if type(engine).submit is Engine.submit else "submit"


def report(side: str) -> RankReport:
    return _engines[side].report()


def unload() -> None:
    pin(None)
    while _engines:
        _engines.popitem()[1].close()


def pin(turn: int | None) -> None:
    """Put every Python thread on one core, the next for each turn, or with None set them free.

    A thread tends to stay on its core, and cores differ, so one engine would otherwise be the faster for life.
    """
    for thread in threading.enumerate() if _CORES else ():
        with contextlib.suppress(OSError):  # it has ended
            os.sched_setaffinity(thread.native_id or 0, _CORES if turn is None else [_CORES[turn % len(_CORES)]])


def run(turns: Sequence[tuple[str, Burst]]) -> list[Timing]:
    return [time_burst(_engines[side], burst) for side, burst in turns]


def time_burst(engine: Engine, burst: Burst) -> Timing:
    engine.take_retries()  # those from before the burst
    started = time.perf_counter()
    if not burst.clients:
        done = engine.generate(burst.requests)
        seconds = latency = time.perf_counter() - started
    elif burst.loop == "submit":
        done, latency = _closed_loop(engine.submit, burst)
        seconds = time.perf_counter() - started
    else:
        with ThreadPoolExecutor(burst.clients) as threads:
            done, latency = _closed_loop(lambda request: threads.submit(lambda: engine.generate([request])[0]), burst)
            seconds = time.perf_counter() - started
    if retries := engine.take_retries():
        raise SetupError(f"the engine cannot be timed while requests have to be sent again: {retries[0]}")
    return Timing(seconds, latency, _problem(burst.requests, done))


def _closed_loop(submit: Callable[[Request], Future[Completion]], burst: Burst) -> tuple[list[Completion], float]:
    """One thread sends for all the clients, so every rank submits in the same order."""
    answered: queue.SimpleQueue[float] = queue.SimpleQueue()
    futures, waited = [], 0.0
    for sent, request in enumerate(burst.requests):
        if sent >= burst.clients:
            waited += answered.get()
        waited -= time.perf_counter()
        futures.append(submit(request))
        futures[-1].add_done_callback(lambda _: answered.put(time.perf_counter()))
    waited += sum(answered.get() for _ in range(min(burst.clients, len(futures))))
    done = [Completion(error=repr(error)) if (error := future.exception()) else future.result() for future in futures]
    return done, waited / len(futures)


def _problem(requests: Sequence[Request], done: Sequence[Completion]) -> str | None:
    if len(done) != len(requests):
        return f"{len(done)} answers came to {len(requests)} requests"
    for request, completion in zip(requests, done, strict=True):
        if completion.error:
            return f"a request was refused: {completion.error}"
        lengths = [len(output.tokens) for output in completion.outputs]
        if lengths != [request.max_tokens] * request.beams:
            return f"a request for {request.max_tokens} tokens got {' and '.join(map(str, lengths)) or 'no output'}"
    return None
