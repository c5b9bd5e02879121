"""The controller's end of one mpirun job.

Each rank has its own socket. Idle ranks then sleep, where an MPI broadcast would spin, and the first socket
to close names the first rank to die.
"""

import contextlib
import functools
import socket
import struct
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil

from enginegate.errors import GateError, SetupError
from enginegate.launch.job import MpiJob, NotStarted
from enginegate.launch.messages import Call, Moved, Raised
from enginegate.launch.mpirun import Mpirun, find_mpirun
from enginegate.launch.postmortem import blamed_by_launcher, excerpt, kills_for_memory, stacks
from enginegate.launch.progress import SAMPLE_SECONDS, Progress

_ECHO_SECONDS = 0.5
_EXIT_SECONDS = 4.0


class WorkerLost(GateError):
    """A rank raised, died or hung. The whole job has been ended."""


class WorkerDied(WorkerLost):
    pass


class TooSlow(SetupError):
    """The ranks were still at work when time ran out, which says nothing against the engine."""


@dataclass
class Patience:
    silence: float = 600.0
    """Seconds with no sign of progress after which a call counts as hung."""
    retries: int = 0
    """Further tries after an error that involves no engine."""
    retried: list[str] = field(default_factory=list)
    """The errors that led to one."""


class Worker:
    def __init__(
        self,
        ranks: int,
        log_prefix: Path,
        environment: Mapping[str, str] | None = None,
        preload: Sequence[str] = (),
        launcher: Mpirun | None = None,
        wrapper: Sequence[str] = (),
        patience: Patience | None = None,
    ) -> None:
        """Start the ranks without waiting for them, so that several workers can start at once.

        A `wrapper` keeps the ranks for its own engine, and runs our program once, outside MPI, to drive them.
        """
        self.ranks, self.driven, self.alive = 1 if wrapper else ranks, bool(wrapper), True
        self._log_prefix, self._patience = log_prefix.absolute(), patience or Patience()
        log_prefix.parent.mkdir(parents=True, exist_ok=True)
        self._start = functools.partial(
            MpiJob, ranks, self._log_prefix, environment or {}, preload, launcher or find_mpirun(), wrapper
        )
        self._job = self._start()

    def log(self, rank: int | None = None) -> Path:
        return Path(f"{self._log_prefix}.{'mpirun' if rank is None else f'rank{rank}'}.log")

    @property
    def logs(self) -> list[Path]:
        return [self.log(rank) for rank in (*range(self.ranks), None)]

    @property
    def pids(self) -> list[int]:
        return [pid for _, pid in sorted(self._job.pids.items())]

    def processes(self) -> list[psutil.Process]:
        """Everything that this job has started and that still runs."""
        return self._job.tree.members()

    def call(self, function: str, *arguments: Any, timeout: float) -> list[Any]:
        """Run `module:function` on every rank and return the results in rank order."""
        if not self.alive:
            raise WorkerLost("the worker has already ended")
        try:
            self._connect()
            for link in self._job.links.values():
                _bound_waits(link, min(timeout, self._patience.silence))
                with contextlib.suppress(OSError):  # a dead or stuck rank is reported when its answer is due
                    link.send(Call(function, arguments))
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
        deadline, kills = time.monotonic() + timeout, kills_for_memory()
        progress = Progress(self.processes, self.logs)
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
                f"rank {raised} of {self.ranks} raised {results[raised].summary}\n{excerpt(self.log(raised))}"
            )
        if waiting:
            raise self._out_of_time(sorted(waiting.values()), timeout, progress.silence())
        return [results[rank] for rank in range(self.ranks)]

    def _died(self, rank: int, kills: int) -> WorkerDied:
        self._end(patience=2)  # mpirun then has time to log the signal
        # After one death mpirun stops the rest. If we were not looking just then, it knows better who was first.
        rank = blamed_by_launcher(self.log(), self._job.pids, rank)
        why = " The kernel killed a process because the host ran out of memory." * (kills_for_memory() > kills)
        return WorkerDied(f"rank {rank} of {self.ranks} died.{why}\n{excerpt(self.log(rank))}\n{excerpt(self.log())}")

    def _out_of_time(self, late: list[int], timeout: float, silence: float) -> GateError:
        alive = {process.pid: process for process in self.processes()}
        ranks = {rank: alive[pid] for rank, pid in self._job.pids.items() if pid in alive}
        details = stacks(ranks, {rank: self.log(rank) for rank in range(self.ranks)})
        who = f"rank {', '.join(map(str, late))} of {self.ranks}"
        if silence >= min(self._patience.silence, timeout / 2):
            return WorkerLost(f"{who} hung: no answer, and no sign of progress for {silence:.0f} s.\n{details}")
        return TooSlow(f"{who} was still at work at the deadline of {timeout:g} s. Raise the timeout.\n{details}")


def _bound_waits(link: Connection, seconds: float) -> None:
    """A stopped rank would block a long message for ever, in either direction."""
    with socket.fromfd(link.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as duplicate:
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            duplicate.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", int(seconds) + 1, 0))
