"""A worker whose ranks srun starts on the nodes of an allocation.

Their processes are out of our reach, so each task is a keeper (`node.py`) that reports on its rank and ends it.
"""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

from enginegate.errors import SetupError
from enginegate.launch.messages import NODE_ORDERS, SECRET, Ended, Hello, ReaperReady, Welcome
from enginegate.launch.network import AuthenticatedListener, hang_up
from enginegate.launch.process.postmortem import excerpt
from enginegate.launch.process.progress import Usage
from enginegate.launch.rank_group import POLL_SECONDS, RankGroup
from enginegate.launch.slurm.srun import NO_MPI, STRAGGLER_SECONDS, Srun


class SrunRankGroup(RankGroup):
    def __init__(
        self,
        ranks: int,
        log_prefix: Path,
        environment: Mapping[str, str],
        preload: Sequence[str],
        launcher: Srun,
        wrapper: Sequence[str],
    ) -> None:
        super().__init__(ranks, log_prefix, preload, wrapper)
        if wrapper and launcher.mpi == NO_MPI:
            raise SetupError(f"{wrapper[0]} needs MPI between nodes. Give --mpi one of `srun --mpi=list`.")
        self._launcher, self._ending, self._welcomed = launcher, False, False
        self._meeting: tuple[str, int] | None = None
        self._arrivals: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        self._keepers: dict[int, Connection] = {}
        self._usage: dict[int, Usage] = {}
        self._ended: dict[int, Ended] = {}
        """The tasks that ended unasked, in the order in which we heard of it."""

        self._door = AuthenticatedListener(launcher.address, self._admit)
        in_mpi = not wrapper and launcher.mpi != NO_MPI
        given = launcher.environment(os.environ) | dict(environment)
        variables = self._variables(given, launcher.most_on_a_node, address=self._door.address, in_mpi=in_mpi)
        orders = {
            "address": self._door.address,
            "name": self._name,
            "log_prefix": str(log_prefix),
            "gpus": [launcher.visible(rank) for rank in range(ranks)],
        }
        variables |= {NODE_ORDERS: json.dumps(orders), SECRET: self._door.secret}
        command = launcher.command([sys.executable, "-m", "enginegate.launch.slurm.node", *self._program])
        try:
            # srun answers TERM by killing its tasks, so if we die it must first be left to see them end.
            self._start(command, variables, linger=STRAGGLER_SECONDS)
        except SetupError:
            self._door.close()
            raise

    def connect(self) -> None:
        super().connect()
        if self._welcomed:
            return
        self._welcomed, gpus = True, self._launcher.gpus
        for rank, link in self.links.items():
            device = self._launcher.visible(rank).index(gpus[rank][0]) if gpus else 0
            with contextlib.suppress(OSError):  # a dead rank is reported when its answer is due
                link.send(Welcome(self._meeting, device, shares_gpu=len(set(gpus)) < len(gpus)))

    def end(self, patience: float) -> None:
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.tree.root.wait(patience)
        finally:
            self._ending = True
            self._door.close()
            for link in list(self._keepers.values()):
                hang_up(link)
        self.tree.end(STRAGGLER_SECONDS)
        for link in self.links.values():
            link.close()
        while not self._arrivals.empty():
            self._arrivals.get().close()

    def usage(self) -> Usage:
        return Usage(*map(sum, zip(Usage(), *list(self._usage.values()), strict=True)))

    def kills_for_memory(self) -> int:
        return sum(ended.kills_for_memory for ended in list(self._ended.values()))

    def ask_for_stacks(self) -> Collection[int]:
        reached = []
        for rank, pid in self.pids.items():
            with contextlib.suppress(KeyError, OSError):
                self._keepers[rank].send(pid)
                reached.append(rank)
        return reached

    def first_to_die(self, noticed: int) -> int:
        first = next((rank for rank, ended in list(self._ended.items()) if ended.status != 0), None)
        if first is None:
            first = noticed
        # The tasks of a cancelled job can hear of it before we do, and that is no fault of the engine's.
        if first not in self._ended or self._ended[first].status in (None, -signal.SIGTERM):
            raise SetupError(
                f"rank {first}{self.where(first)} was stopped from outside, as when Slurm cancels or preempts a job "
                f"or loses a node.\n{excerpt(self._log)}"
            )
        return first if first < self._expected else noticed

    def launched(self) -> list[int]:
        return sorted(self._keepers)

    def where(self, rank: int) -> str:
        return f" on {self._launcher.nodes[rank]}"

    def _arrival(self) -> Connection | None:
        with contextlib.suppress(queue.Empty):
            return self._arrivals.get(timeout=POLL_SECONDS)
        return None

    def _given_up(self) -> str | None:
        hint = f"Does this environment's MPI work with `srun --mpi={self._launcher.mpi}`? --mpi names another type."
        if failed := [rank for rank, ended in list(self._ended.items()) if ended.status != 0]:
            why = f"rank {failed[0]}{self.where(failed[0])} ended before it could report."
        elif self.tree.root.poll() is not None:
            why = "srun could not start the worker."
        else:
            return None
        return why if self._launcher.mpi == NO_MPI else f"{why} {hint}"

    def _greet(self, hello: Hello, link: Connection) -> None:
        super()._greet(hello, link)
        self._meeting = hello.meeting or self._meeting

    def _admit(self, link: Connection) -> None:
        with contextlib.suppress(EOFError, OSError):
            if isinstance(first := link.recv(), ReaperReady):
                self._listen_to(first.rank, link)
            else:
                self._arrivals.put(link)

    def _listen_to(self, rank: int, keeper: Connection) -> None:
        self._keepers[rank] = keeper
        if self._ending:
            hang_up(keeper)
        try:
            while True:
                if isinstance(news := keeper.recv(), Ended):
                    self._ended[rank] = news
                else:
                    self._usage[rank] = news
        finally:
            del self._keepers[rank]
            keeper.close()
