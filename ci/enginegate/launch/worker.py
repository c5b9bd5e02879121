"""The controller's end of a worker, and the pool that keeps one worker warm for each role."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, TypeVar

import psutil
from typing_extensions import TypeVarTuple, Unpack

from enginegate.errors import GateError, OutOfMemory, SetupError, says_out_of_memory
from enginegate.launch.messages import Moved, Raised, WorkerCall, launcher_log, rank_log
from enginegate.launch.mpirun import Mpirun, find_mpirun
from enginegate.launch.network import bound_waits
from enginegate.launch.process.postmortem import excerpt, stacks
from enginegate.launch.process.progress import SAMPLE_SECONDS, Progress
from enginegate.launch.rank_group import MpiRankGroup, NotStarted, RankGroup
from enginegate.launch.remote import name_of
from enginegate.launch.slurm.rank_group import SrunRankGroup
from enginegate.launch.slurm.srun import Srun

_ECHO_SECONDS = 0.5
"""After one rank raises, how long to wait for news that another had died first."""
_EXIT_SECONDS = 4.0
"""How long ranks get to leave by themselves."""
_LOGGING_SECONDS = 2.0
"""After a death, mpirun needs a moment to log the signal."""


Arguments = TypeVarTuple("Arguments")
Returned = TypeVar("Returned")


class WorkerLost(GateError):
    """A rank raised, died or hung. All its ranks have been ended."""

    modules: frozenset[str] = frozenset()
    """Those that the exception passed through, if the rank raised one."""


class WorkerRaisedOurs(WorkerLost):
    """A rank raised in enginegate's own code or libraries."""


class WorkerDied(WorkerLost):
    """A rank's process ended without an answer."""


class WorkerOutOfMemory(WorkerLost, OutOfMemory):
    """A rank raised or hung because its GPU was full."""


class WorkerDiedOutOfMemory(WorkerDied, OutOfMemory):
    """A rank died, and its log says that its GPU was full."""


class TooSlow(SetupError):
    """The ranks were still at work when time ran out, which says nothing against the engine."""


@dataclass(frozen=True)
class Limits:
    """How long a worker may be silent, and how often it may be started again."""

    silence: float = 600.0
    """Seconds with no sign of progress after which a call counts as hung."""
    retries: int = 0
    """Further tries after an error that involves no engine."""


@dataclass
class Incidents:
    """What went wrong with workers without deciding a check. The check's result takes these up."""

    retried: list[str] = field(default_factory=list)
    """The errors that led to another try."""
    leaked: set[int] = field(default_factory=set)
    """Processes of ended workers whose GPU memory we gave up waiting for."""


class Worker:
    """A group of ranks that runs the functions that the controller names. After any failure it is ended whole."""

    def __init__(
        self,
        ranks: int,
        log_prefix: Path,
        environment: Mapping[str, str] | None = None,
        preload: Sequence[str] = (),
        launcher: Mpirun | Srun | None = None,
        wrapper: Sequence[str] = (),
        limits: Limits | None = None,
        incidents: Incidents | None = None,
    ) -> None:
        """Start the ranks without waiting for them, so that several workers can start at once.

        A `wrapper` keeps the ranks for its own engine, and runs our program once, outside MPI, to drive them.
        """
        self.ranks = 1 if wrapper else ranks
        self.driven = bool(wrapper)
        self.remote = isinstance(launcher, Srun)
        self.alive = True
        self._started = False
        self._log_prefix = log_prefix.absolute()
        self._limits = limits or Limits()
        self._incidents = incidents or Incidents()
        log_prefix.parent.mkdir(parents=True, exist_ok=True)
        common = (ranks, self._log_prefix, environment or {}, preload)
        self._start: Callable[[], RankGroup]
        if isinstance(launcher, Srun):
            self._start = functools.partial(SrunRankGroup, *common, launcher, wrapper)
        else:
            self._start = functools.partial(MpiRankGroup, *common, launcher or find_mpirun(), wrapper)
        self._group: RankGroup = self._start()

    def log(self, rank: int | None = None) -> Path:
        if rank is None:
            return launcher_log(self._log_prefix)
        return rank_log(self._log_prefix, rank)

    @property
    def logs(self) -> list[Path]:
        return [self.log(rank) for rank in (*range(self.ranks), None)]

    @property
    def pids(self) -> list[int]:
        return [pid for _, pid in sorted(self._group.pids.items())]

    def processes(self) -> list[psutil.Process]:
        """Everything that this job has started and that still runs, on this host. An srun outlives its tasks."""
        return self._group.tree.members()

    def census(self) -> tuple[list[int], int]:
        """The ranks that the launcher has running, and how many workers they have spawned through mpi4py."""
        return self._group.launched(), self._group.usage().spawned

    def ping(self, timeout: float) -> None:
        """Wait until every rank answers."""
        self.call(os.getpid, timeout=timeout)

    def await_start(self, timeout: float) -> None:
        """Until the ranks have joined and done their imports. `call` would wait for that too."""
        if not self._started:
            self.ping(timeout)
            self._started = True

    def call(
        self, function: Callable[[Unpack[Arguments]], Returned] | str, *arguments: Unpack[Arguments], timeout: float
    ) -> list[Returned]:
        """Run a function on every rank, and return the results in rank order.

        Give `module:function` as text only where it is not known before the run. See `launch.remote` for the rest.
        """
        if not self.alive:
            raise WorkerLost("the worker has already ended")
        try:
            self._connect()
            for link in self._group.links.values():
                bound_waits(link, min(timeout, self._limits.silence))
                with contextlib.suppress(OSError):  # a dead or stuck rank is reported when its answer is due
                    link.send(WorkerCall(name_of(function), arguments))
            return self._collect(timeout)
        except BaseException:
            # The other ranks may be stuck in a collective, so no failure leaves a worker fit for use.
            self._end(patience=0)
            raise

    def close(self, at_once: bool = False) -> None:
        for link in self._group.links.values():
            with contextlib.suppress(OSError):
                link.send(None)
        self._end(patience=_EXIT_SECONDS if self._group.links and not at_once else 0)

    def _end(self, patience: float) -> None:
        if self.alive:
            self.alive = False
            self._group.end(patience)
            self._incidents.leaked |= self._group.on_gpu_still

    def _connect(self) -> None:
        for _ in range(self._limits.retries):
            try:
                return self._group.connect()
            except NotStarted as error:
                self._incidents.retried.append(str(error))
                self._group.end(patience=0)
                self._group = self._start()
        return self._group.connect()

    def _collect(self, timeout: float) -> list[Any]:
        deadline = time.monotonic() + timeout
        kills = self._group.kills_for_memory()
        progress = Progress(self._group.usage, self.logs)
        waiting: dict[Any, int] = {link: rank for rank, link in sorted(self._group.links.items())}
        results: dict[int, Any] = {}
        raised: int | None = None
        while waiting and (left := deadline - time.monotonic()) > 0 and progress.silence() < self._limits.silence:
            ready = wait(list(waiting), timeout=min(left, SAMPLE_SECONDS))
            for rank in [waiting[link] for link in ready]:
                try:
                    answer = self._group.links[rank].recv()
                except (EOFError, OSError):
                    raise self._died(rank, kills) from None
                progress.moved()
                if not isinstance(answer, Moved):
                    results[rank] = answer
                    del waiting[self._group.links[rank]]
                if isinstance(answer, Raised) and (raised is None or answer.when < results[raised].when):
                    # This may only be the echo of another rank's death, which then outranks it.
                    raised = rank
                    deadline = time.monotonic() + _ECHO_SECONDS
        if raised is not None:
            raise self._raised(raised, results[raised])
        if waiting:
            raise self._out_of_time(sorted(waiting.values()), timeout, progress.silence())
        return [results[rank] for rank in range(self.ranks)]

    def _raised(self, rank: int, raised: Raised) -> GateError:
        if raised.explained:
            return raised.explained
        message = f"{self._name(rank)} raised {raised.summary}\n{excerpt(self.log(rank))}"
        if says_out_of_memory(message):
            return WorkerOutOfMemory(message)
        lost = WorkerRaisedOurs(message) if raised.ours else WorkerLost(message)
        lost.modules = raised.modules
        return lost

    def _died(self, noticed: int, kills_before: int) -> WorkerLost:
        self._end(patience=_LOGGING_SECONDS)
        rank = self._group.first_to_die(noticed)
        headline = f"{self._name(rank)} died."
        if self._group.kills_for_memory() > kills_before:
            headline += " The kernel killed a process because the host ran out of memory."
        logs = f"{excerpt(self.log(rank))}\n{excerpt(self.log())}"
        kind = WorkerDiedOutOfMemory if says_out_of_memory(logs) else WorkerDied
        return kind(f"{headline}\n{logs}")

    def _name(self, rank: int) -> str:
        return f"rank {rank} of {self.ranks}{self._group.where(rank)}"

    def _out_of_time(self, late: list[int], timeout: float, silence: float) -> GateError:
        details = stacks(self._group.ask_for_stacks, {rank: self.log(rank) for rank in range(self.ranks)})
        who = f"rank {', '.join(map(str, late))} of {self.ranks}"
        if silence >= min(self._limits.silence, timeout / 2):
            kind = WorkerOutOfMemory if says_out_of_memory(details) else WorkerLost
            return kind(f"{who} hung: no answer, and no sign of progress for {silence:.0f} s.\n{details}")
        return TooSlow(f"{who} was still at work at the deadline of {timeout:g} s. Raise the timeout.\n{details}")


class WorkerPool:
    """Keeps one warm worker for each role, because starting one costs more than most checks."""

    def __init__(self, logs: Path, limits: Limits | None = None) -> None:
        self.incidents = Incidents()
        self._logs = logs
        self._limits = limits
        self._workers: dict[str, tuple[object, Worker]] = {}
        self._launches = 0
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
            log_prefix = self._new_log_prefix(role)
            worker = Worker(ranks, log_prefix, environment, preload, launcher, wrapper, self._limits, self.incidents)
            self._workers[role] = (layout, worker)
        self.used[worker] = None
        return worker

    def _new_log_prefix(self, role: str) -> Path:
        """Lanes share the folder, so a name is claimed by making its first file."""
        self._logs.mkdir(parents=True, exist_ok=True)
        if not self._launches:  # a resumed run keeps the logs that it finds
            earlier = self._logs.glob("[0-9]*-*.mpirun.log")
            self._launches = max((int(log.name.partition("-")[0]) for log in earlier), default=0)
        while True:
            self._launches += 1
            prefix = self._logs / f"{self._launches:03}-{role}"
            try:
                launcher_log(prefix).touch(exist_ok=False)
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
