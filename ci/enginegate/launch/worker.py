"""The controller's end of a worker, and the pool that keeps one worker warm for each role."""

import contextlib
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import psutil

from enginegate.errors import GateError, SetupError
from enginegate.launch.messages import Moved, Raised, WorkerCall
from enginegate.launch.mpirun import Mpirun, find_mpirun
from enginegate.launch.network import bound_waits
from enginegate.launch.process.postmortem import excerpt, stacks
from enginegate.launch.process.progress import SAMPLE_SECONDS, Progress
from enginegate.launch.rank_group import MpiRankGroup, NotStarted, RankGroup
from enginegate.launch.slurm.rank_group import SrunRankGroup
from enginegate.launch.slurm.srun import Srun

_ECHO_SECONDS = 0.5
_EXIT_SECONDS = 4.0


class WorkerLost(GateError):
    """A rank raised, died or hung. The whole job has been ended."""


class WorkerDied(WorkerLost):
    pass


class TooSlow(SetupError):
    """The ranks were still at work when time ran out, which says nothing against the engine."""


@dataclass
class Limits:
    silence: float = 600.0
    """Seconds with no sign of progress after which a call counts as hung."""
    retries: int = 0
    """Further tries after an error that involves no engine."""
    retried: list[str] = field(default_factory=list)
    """The errors that led to one."""
    leaked: set[int] = field(default_factory=set)
    """Processes of ended workers whose GPU memory we gave up waiting for."""


class Worker:
    def __init__(
        self,
        ranks: int,
        log_prefix: Path,
        environment: Mapping[str, str] | None = None,
        preload: Sequence[str] = (),
        launcher: Mpirun | Srun | None = None,
        wrapper: Sequence[str] = (),
        patience: Limits | None = None,
    ) -> None:
        """Start the ranks without waiting for them, so that several workers can start at once.

        A `wrapper` keeps the ranks for its own engine, and runs our program once, outside MPI, to drive them.
        """
        self.ranks, self.driven, self.alive = 1 if wrapper else ranks, bool(wrapper), True
        self._log_prefix, self._patience = log_prefix.absolute(), patience or Limits()
        log_prefix.parent.mkdir(parents=True, exist_ok=True)
        self.remote, self._started = isinstance(launcher, Srun), False
        common = (ranks, self._log_prefix, environment or {}, preload)
        self._start: Callable[[], RankGroup] = (
            functools.partial(SrunRankGroup, *common, launcher, wrapper)
            if isinstance(launcher, Srun)
            else functools.partial(MpiRankGroup, *common, launcher or find_mpirun(), wrapper)
        )
        self._job: RankGroup = self._start()

    def log(self, rank: int | None = None) -> Path:
        return Path(f"{self._log_prefix}.{'mpirun' if rank is None else f'rank{rank}'}.log")

    @property
    def logs(self) -> list[Path]:
        return [self.log(rank) for rank in (*range(self.ranks), None)]

    @property
    def pids(self) -> list[int]:
        return [pid for _, pid in sorted(self._job.pids.items())]

    def processes(self) -> list[psutil.Process]:
        """Everything that this job has started and that still runs, on this host. An srun outlives its tasks."""
        return self._job.tree.members()

    def census(self) -> tuple[list[int], int]:
        """The ranks that the launcher has running, and how many workers they have spawned through mpi4py."""
        return self._job.launched(), self._job.usage().spawned

    def await_start(self, timeout: float) -> None:
        """Until the ranks have joined and done their imports. `call` would wait for that too."""
        if not self._started:
            self.call("builtins:int", timeout=timeout)
            self._started = True

    def call(self, function: str, *arguments: Any, timeout: float) -> list[Any]:
        """Run `module:function` on every rank and return the results in rank order."""
        if not self.alive:
            raise WorkerLost("the worker has already ended")
        try:
            self._connect()
            for link in self._job.links.values():
                bound_waits(link, min(timeout, self._patience.silence))
                with contextlib.suppress(OSError):  # a dead or stuck rank is reported when its answer is due
                    link.send(WorkerCall(function, arguments))
            return self._collect(timeout)
        except BaseException:
            # The other ranks may be stuck in a collective, so no failure leaves a worker fit for use.
            self._end(patience=0)
            raise

    def close(self, at_once: bool = False) -> None:
        for link in self._job.links.values():
            with contextlib.suppress(OSError):
                link.send(None)
        self._end(patience=_EXIT_SECONDS if self._job.links and not at_once else 0)

    def _end(self, patience: float) -> None:
        if self.alive:
            self.alive = False
            self._job.end(patience)
            self._patience.leaked |= self._job.on_gpu_still

    def _connect(self) -> None:
        for _ in range(self._patience.retries):
            try:
                return self._job.connect()
            except NotStarted as error:
                self._patience.retried.append(str(error))
                self._job.end(patience=0)
                self._job = self._start()
        return self._job.connect()

    def _collect(self, timeout: float) -> list[Any]:
        deadline, kills = time.monotonic() + timeout, self._job.kills_for_memory()
        progress = Progress(self._job.usage, self.logs)
        waiting: dict[Any, int] = {link: rank for rank, link in sorted(self._job.links.items())}
        results: dict[int, Any] = {}
        raised: int | None = None
        while waiting and (left := deadline - time.monotonic()) > 0 and progress.silence() < self._patience.silence:
            ready = wait(list(waiting), timeout=min(left, SAMPLE_SECONDS))
            for rank in [waiting[link] for link in ready]:
                try:
                    answer = self._job.links[rank].recv()
                except (EOFError, OSError):
                    raise self._died(rank, kills) from None
                progress.moved()
                if not isinstance(answer, Moved):
                    results[rank] = answer
                    del waiting[self._job.links[rank]]
                if isinstance(answer, Raised) and (raised is None or answer.when < results[raised].when):
                    # This may only be the echo of another rank's death, which then outranks it.
                    raised, deadline = rank, time.monotonic() + _ECHO_SECONDS
        if raised is not None:
            raise results[raised].explained or WorkerLost(
                f"{self._name(raised)} raised {results[raised].summary}\n{excerpt(self.log(raised))}"
            )
        if waiting:
            raise self._out_of_time(sorted(waiting.values()), timeout, progress.silence())
        return [results[rank] for rank in range(self.ranks)]

    def _died(self, rank: int, kills: int) -> WorkerDied:
        self._end(patience=2)  # mpirun then has time to log the signal
        rank, killing = self._job.first_to_die(rank), self._job.kills_for_memory() > kills
        why = " The kernel killed a process because the host ran out of memory." * killing
        return WorkerDied(f"{self._name(rank)} died.{why}\n{excerpt(self.log(rank))}\n{excerpt(self.log())}")

    def _name(self, rank: int) -> str:
        return f"rank {rank} of {self.ranks}{self._job.where(rank)}"

    def _out_of_time(self, late: list[int], timeout: float, silence: float) -> GateError:
        details = stacks(self._job.ask_for_stacks, {rank: self.log(rank) for rank in range(self.ranks)})
        who = f"rank {', '.join(map(str, late))} of {self.ranks}"
        if silence >= min(self._patience.silence, timeout / 2):
            return WorkerLost(f"{who} hung: no answer, and no sign of progress for {silence:.0f} s.\n{details}")
        return TooSlow(f"{who} was still at work at the deadline of {timeout:g} s. Raise the timeout.\n{details}")


class WorkerPool:
    def __init__(self, logs: Path, patience: Limits | None = None) -> None:
        self._logs, self._patience = logs, patience
        self._workers: dict[str, tuple[object, Worker]] = {}
        # A resumed run keeps the logs that it finds.
        self._launches = max((int(log.name.partition("-")[0]) for log in logs.glob("[0-9]*-*.mpirun.log")), default=0)
        self.used: dict[Worker, None] = {}
        """The workers that were asked for since this was last cleared, in order."""

    def get(
        self,
        role: str,
        ranks: int,
        environment: Mapping[str, str],
        preload: Sequence[str] = (),
        wrapper: Sequence[str] = (),
        launcher: Srun | None = None,
    ) -> Worker:
        """The role's worker, replaced if it has failed or was started for another layout."""
        layout = (ranks, dict(environment), tuple(wrapper), launcher)
        known, worker = self._workers.get(role, (None, None))
        if worker is None or known != layout or not worker.alive:
            self.end(role)
            worker = Worker(ranks, self._new_log_prefix(role), environment, preload, launcher, wrapper, self._patience)
            self._workers[role] = (layout, worker)
        self.used[worker] = None
        return worker

    def _new_log_prefix(self, role: str) -> Path:
        """Lanes share the folder, so a name is claimed by making its first file."""
        self._logs.mkdir(parents=True, exist_ok=True)
        while True:
            self._launches += 1
            prefix = self._logs / f"{self._launches:03}-{role}"
            try:
                Path(f"{prefix}.mpirun.log").touch(exist_ok=False)
            except FileExistsError:
                continue
            except OSError as error:
                raise SetupError(f"cannot start a worker: {error}") from None
            return prefix

    def running(self, role: str) -> Worker | None:
        _, worker = self._workers.get(role, (None, None))
        return worker if worker and worker.alive else None

    def end(self, role: str, at_once: bool = False) -> None:
        if role in self._workers:
            self._workers.pop(role)[1].close(at_once)

    def close(self, at_once: bool = False) -> None:
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda role: self.end(role, at_once), list(self._workers)))
