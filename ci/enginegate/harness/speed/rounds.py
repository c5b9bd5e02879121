"""Loads the engines of one measurement with nothing else on their GPUs, and runs rounds on them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from enginegate.backends import BackendSpec
from enginegate.backends.timing import Burst, Loop, Timing
from enginegate.backends.trtllm.line import runtime_of
from enginegate.backends.trtllm.spec import TrtllmSpec
from enginegate.contract import Job
from enginegate.errors import CheckFailed, InputError, SetupError, Unsupported
from enginegate.harness.context import CaseContext
from enginegate.harness.speed.hardware import Peak
from enginegate.harness.speed.workload import BASELINE, ENGINE, Round, Workload
from enginegate.launch.slurm.srun import Allocation
from enginegate.launch.worker import Worker, WorkerLost
from enginegate.plan.settings import Settings
from enginegate.plan.shape import Shape

WARM_UP_ROUNDS = 2


@dataclass(frozen=True)
class TimedEngine:
    backend: BackendSpec
    folder: Path
    job: Job


class EnginePair:
    def __init__(self, context: CaseContext, workload: Workload, sides: Mapping[str, TimedEngine], warm: bool) -> None:
        """With `warm` the engine's worker is not replaced, so what it did before may show in the figures."""
        self._context, self._workload, self._sides, self._warm = context, workload, sides, warm
        self._workers: dict[str, Worker] = {}
        self._loops: dict[str, Loop | None] = {}
        self._turn = 0
        self.missing: list[str] = []
        self.peak = Peak(context.placement.gpus)
        self.one_process = all(side.backend.in_process for side in sides.values())

    def __enter__(self) -> "EnginePair":
        try:
            self._load(ENGINE)
            with self.peak:
                self._warm_up(ENGINE)
            if BASELINE in self._sides:
                self._load(BASELINE)
                self._warm_up(BASELINE)
        except BaseException:
            self._end()
            raise
        return self

    def __exit__(self, error: object, *_: object) -> None:
        try:
            if not error:
                self._context.ranks = self._call(ENGINE, "report", ENGINE)
                for name in [ENGINE] if self.one_process else self._sides:
                    self._call(name, "unload")
        finally:
            if error or not self._warm:
                self._end()

    def two_rounds(self) -> list[Round]:
        """In the order A B B A, so that a steady drift cancels. The sides of a round get the same prompts."""
        job, names = self._sides[ENGINE].job, list(self._sides)
        # Threads that a CPU kernel starts would inherit the one core.
        if self.one_process and job.settings.ranks == 1 and (job.device == "cuda" or _one_thread()):
            self._turn += 1
            self._call(ENGINE, "pin", self._turn)
        return [self._round(names), self._round(names[::-1])]

    def _load(self, name: str) -> None:
        side, workload = self._sides[name], self._workload
        self._workers[name] = self._context.workers.engine(side.job, ENGINE if self.one_process else name)
        answers = self._call(name, "load", name, side.backend.entry, side.backend.arguments, side.folder, side.job)
        profile, _, loop = answers[0]
        if name == ENGINE:
            self._context.ranks = [report for _, report, _ in answers]
        if reason := profile.lacks.get("token ids"):
            raise Unsupported(f"the {name} cannot be given a workload of fixed lengths: {reason}")
        require_room(workload, side.job.settings, side.job.shape, profile.max_length, profile.max_prompt)
        no_async = {**side.backend.lacks(side.job), **profile.lacks}.get("async")
        self._loops[name] = None if no_async and loop == "submit" else loop
        if workload.clients and not self._loops[name]:
            why = f" ({no_async})" * bool(no_async)
            self.missing.append(f"concurrent load was not measured, because the {name} has no submit{why}")

    def _warm_up(self, name: str) -> None:
        for _ in range(WARM_UP_ROUNDS):
            self._round([name])

    def _bursts(self, names: Sequence[str]) -> dict[str, Burst]:
        loops, jobs = {self._loops[name] for name in names}, [self._sides[name].job for name in self._sides]
        vocab, beams = min(job.shape.vocab for job in jobs), min(job.settings.beams for job in jobs)
        return self._workload.bursts(vocab, beams, loops.pop() if len(loops) == 1 else None)

    def _round(self, names: Sequence[str]) -> Round:
        """The sides take turns burst by burst: the closer two timings are, the more of a host's noise they share."""
        bursts = self._bursts(names)
        turns = [(name, burst) for burst in bursts.values() for name in names]
        if self.one_process:
            timings: list[Timing] = self._call(ENGINE, "run", turns)[0]
        else:
            timings = [self._call(name, "run", [(name, burst)])[0][0] for name, burst in turns]
        for (name, _), timing in zip(turns, timings, strict=True):
            if timing.problem:
                raise (CheckFailed if name == ENGINE else SetupError)(f"the {name} was not timed: {timing.problem}.")
        own = {name: zip(bursts, timings[index :: len(names)], strict=True) for index, name in enumerate(names)}
        return {name: self._workload.figures(dict(timed)) for name, timed in own.items()}

    def _call(self, name: str, function: str, *arguments: Any) -> list[Any]:
        context = self._context
        try:
            return self._workers[name].call(
                f"enginegate.backends.timing:{function}", *arguments, timeout=context.session.timeout_of(context.case)
            )
        except WorkerLost as error:
            if name == BASELINE or (len(self._workers) > 1 and "out of memory" in str(error)):
                raise SetupError(f"the engine could not be timed beside its baseline: {error}") from None
            raise context.blame("the engine failed", error) from None

    def _end(self) -> None:
        for role in (ENGINE, BASELINE):
            self._context.session.pool.end(role)


def _one_thread() -> bool:
    return os.environ.get("OMP_NUM_THREADS") == "1"


def require_room(
    workload: Workload, settings: Settings, shape: Shape, max_length: int | None = None, max_prompt: int | None = None
) -> None:
    longest = min(filter(None, (settings.max_seq_len, shape.positions, max_length)))
    prompt = min(filter(None, (longest, settings.max_input_len, max_prompt)))
    if workload.prompt_tokens > prompt or workload.prompt_tokens + workload.output_tokens > longest:
        raise InputError(
            f"the workload ({workload}) does not fit an engine that takes prompts of {prompt} tokens and {longest} "
            "in all. Give the test a smaller Workload."
        )


LOOKS = (4, 6, 10, 16)
ROLE = "bench"
_TURNS = 8
"""Requests for each client, so that starting and draining are a small part of a run."""


def require_applicable(context: CaseContext) -> None:
    backend, case, machine = context.session.backend, context.case, context.session.machine
    if not isinstance(backend, TrtllmSpec):
        raise Unsupported("trtllm-bench runs only the trtllm backend's engines")
    if runtime_of(backend.line, case.settings) == "runner":
        raise Unsupported("trtllm-bench uses the LLM API, which refuses an engine with no attention plugin")
    if case.has_adapters:
        raise Unsupported("trtllm-bench would time this case without its adapters")
    if isinstance(machine, Allocation) and len({machine.homes[gpu.uuid] for gpu in context.placement.gpus}) > 1:
        raise Unsupported("trtllm-bench starts its own ranks, all on one node")


def one_round(context: CaseContext, side: TimedEngine, workload: Workload) -> list[Round]:
    clients = workload.clients or workload.batch
    count = max(workload.requests, _TURNS * clients)
    requests = workload.fresh(count, workload.output_tokens, side.job.shape.vocab, side.job.settings.beams)
    try:
        figures, report = context.workers.tool(ROLE, side.job.settings.ranks).call(
            "enginegate.backends.trtllm.bench:run",
            *(side.folder, side.job, requests, clients),
            timeout=context.session.timeout_of(context.case),
        )[0]
    except WorkerLost as error:
        raise context.blame("trtllm-bench failed", error) from None
    context.ranks = [replace(report, device=context.placement.gpus[0].name) if context.placement.gpus else report]
    return [{ENGINE: figures}]
