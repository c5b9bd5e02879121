"""What an engine does with errors, with time, and at its end."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from enginegate.errors import CheckFailed, GateError
from enginegate.gates.verdict import Verdict
from enginegate.harness.engine import EngineHandle
from enginegate.harness.remote import engine_worker
from enginegate.plan.machine import gpu_processes
from enginegate.runtime.common import conclude, differ, judged, send, short_requests

_WARM_UP_ROUNDS = 2
_ROUNDS = 20
_PLANTED = "planted by the runtime check"
_RELEASE_SECONDS = 10


@dataclass(frozen=True)
class Raise:
    """A logits processor that raises: in one process, or in all."""

    pid: int | None = None

    def __call__(self, generated: Sequence[int], logits: Any) -> None:
        if self.pid in (None, os.getpid()):
            raise RuntimeError(_PLANTED)


def bad_request(engine: EngineHandle) -> Verdict:
    """A bad request fails alone: its neighbours, and the requests after it, are served."""
    engine = engine.able_to("token ids")
    facts = engine.context.facts
    good = short_requests(engine, 2)
    bad = {
        "an empty prompt": replace(good[0], prompt=()),
        "a token outside the vocabulary": replace(good[0], prompt=(1, facts.vocab + 1000)),
        "a prompt past the length limit": replace(good[0], prompt=(1,) * (engine.settings.max_seq_len + 1)),
    }
    if unchecked := engine.profile().lacks.get("token checks", ""):
        del bad["a token outside the vocabulary"]
    before = engine.generate(good)
    first, *refused, last = engine.generate([good[0], *bad.values(), good[1]])
    problems = [f"{name} was not refused" for name, done in zip(bad, refused, strict=True) if not done.error]
    if differ(engine, before, [first, last]):
        problems.append("its neighbours' output changed")
    afterwards = send(engine, "afterwards", good)
    if unchecked:
        afterwards.unreached.append(f"a token outside the vocabulary ({unchecked})")
    return conclude(engine, "bad request", problems, f"{len(bad)} were refused alone", *judged(engine, afterwards))


def background_error(engine: EngineHandle) -> Verdict:
    """An error in the thread that serves asynchronous requests reaches the caller, and the engine goes on."""
    engine = engine.able_to("async", "processors")
    good = short_requests(engine, 1)
    engine.call(engine_worker.submit, [replace(good[0], processor=Raise())])
    (done,) = engine.call(engine_worker.collect)[0]
    if engine.worker().driven:
        engine.context.session.loader.end_engine()  # such an error may end TensorRT-LLM's executor, which is no fault
    problems = _unless_planted(done.error or "a result")
    afterwards = judged(engine, send(engine, "afterwards", good))
    return conclude(engine, "background error", problems, "it reached the caller", *afterwards)


def worker_error(engine: EngineHandle) -> Verdict:
    """An error on the last rank alone reaches the caller, where the other ranks could hide it by waiting."""
    engine = engine.able_to("processors")
    # Which of a driven engine's ranks runs the processor is its own choice.
    request = short_requests(engine, 1, processor=Raise(None if engine.worker().driven else engine.worker().pids[-1]))
    try:
        told = engine.generate(request)[0].error or "a result"
    except GateError as error:
        if _PLANTED not in str(error) and not isinstance(error, CheckFailed):
            raise
        told = str(error)
    if _PLANTED in told:
        engine.context.broken = None
        engine.context.session.loader.end_engine()
    return conclude(engine, "worker error", _unless_planted(told), "it reached the caller")


def _unless_planted(told: str) -> list[str]:
    if _PLANTED in told:
        return []
    return [f"the caller got {told}, not the error"]


def no_leaks(engine: EngineHandle) -> Verdict:
    """Twenty rounds of requests leave no result and no tensor behind, on any rank."""
    engine = engine.able_to("async")

    def held_after(rounds: int) -> list[tuple[int, int]]:
        for _ in range(rounds):
            engine.generate(short_requests(engine, 3, 3))
            engine.call(engine_worker.submit, short_requests(engine, 1, 2))
            engine.call(engine_worker.collect)
        return list(zip(engine.call(engine_worker.results_alive), engine.call(engine_worker.memory_bytes), strict=True))

    before = held_after(_WARM_UP_ROUNDS)
    after = held_after(_ROUNDS)
    problems = [
        f"rank {rank} gained {later[0] - earlier[0]} results and {later[1] - earlier[1]} bytes"
        for rank, (earlier, later) in enumerate(zip(before, after, strict=True))
        if later[0] > earlier[0] or later[1] > earlier[1]
    ]
    return conclude(engine, "leaks", problems, f"nothing gained in {_ROUNDS} rounds")


def shutdown(engine: EngineHandle) -> Verdict:
    """Leaving the `with` block ends every rank, and the driver no longer lists them."""
    with engine:
        engine.generate(short_requests(engine, 1))
        ranks = engine.worker().processes()
        on_gpu = gpu_processes()

    def left() -> list[str]:
        running = [f"process {rank.pid} still runs" for rank in ranks if rank.is_running()]
        return running + [f"process {rank.pid} still holds the GPU" for rank in ranks if rank.pid in gpu_processes()]

    deadline = time.monotonic() + _RELEASE_SECONDS
    while left() and time.monotonic() < deadline:
        time.sleep(0.1)
    seen = sum(rank.pid in on_gpu for rank in ranks)
    return conclude(engine, "shutdown", left(), f"{len(ranks)} processes ended; the driver had listed {seen} of them")
