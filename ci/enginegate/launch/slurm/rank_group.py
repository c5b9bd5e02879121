"""A worker whose ranks srun starts on the nodes of an allocation.

Their processes are out of our reach, so each task is a reaper (`node.py`) that reports on its rank and ends it.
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
from enginegate.launch.slurm.relay import on_host
from enginegate.launch.slurm.srun import NO_MPI, STRAGGLER_SECONDS, Srun


class SrunRankGroup(RankGroup):
    """Ranks that srun starts. Each rank, and each rank's reaper, has its own link to the controller."""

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
        self._launcher = launcher
        self._ending = False
        self._welcomed = False
        self._meeting: tuple[str, int] | None = None
        self._arrivals: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        self._reapers: dict[int, Connection] = {}
        self._usage: dict[int, Usage] = {}
        self._ended: dict[int, Ended] = {}
        """The tasks that ended unasked, in the order in which we heard of it."""

        self._listener = AuthenticatedListener(launcher.address, self._admit)
        in_mpi = not wrapper and launcher.mpi != NO_MPI
        given = launcher.environment(os.environ) | dict(environment)
        variables = self._variables(given, launcher.most_on_a_node, address=self._listener.address, in_mpi=in_mpi)
        orders = {
            "address": self._listener.address,
            "name": self._name,
            "log_prefix": str(log_prefix),
            "gpus": [launcher.visible(rank) for rank in range(ranks)],
        }
        variables |= {NODE_ORDERS: json.dumps(orders), SECRET: self._listener.secret}
        command = launcher.command([sys.executable, "-m", "enginegate.launch.slurm.node", *self._program])
        try:
            # srun answers TERM by killing its tasks, so if we die it must first be left to see them end.
            self._start(on_host(command), variables, linger=STRAGGLER_SECONDS)
        except SetupError:
            self._listener.close()
            raise

    def connect(self) -> None:
        super().connect()
        if self._welcomed:
            return
        self._welcomed = True
        gpus = self._launcher.gpus
        shares_gpu = len(set(gpus)) < len(gpus)
        for rank, link in self.links.items():
            device = self._launcher.visible(rank).index(gpus[rank][0]) if gpus else 0
            with contextlib.suppress(OSError):  # a dead rank is reported when its answer is due
                link.send(Welcome(self._meeting, device, shares_gpu))

    def end(self, patience: float) -> None:
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.tree.root.wait(patience)
        finally:
            self._ending = True
            self._listener.close()
            for link in list(self._reapers.values()):
                hang_up(link)
        self.tree.end(STRAGGLER_SECONDS)
        for link in self.links.values():
            link.close()
        while not self._arrivals.empty():
            self._arrivals.get().close()

    def usage(self) -> Usage:
        usages = list(self._usage.values())
        return Usage(
            traffic=sum(usage.traffic for usage in usages),
            memory=sum(usage.memory for usage in usages),
            spawned=sum(usage.spawned for usage in usages),
        )

    def kills_for_memory(self) -> int:
        return sum(ended.kills_for_memory for ended in list(self._ended.values()))

    def ask_for_stacks(self) -> Collection[int]:
        reached = []
        for rank, pid in self.pids.items():
            with contextlib.suppress(KeyError, OSError):
                self._reapers[rank].send(pid)
                reached.append(rank)
        return reached

    def first_to_die(self, noticed: int) -> int:
        failed = self._failed_ranks()
        first = failed[0] if failed else noticed
        # The tasks of a cancelled job can hear of it before we do, and that is no fault of the engine's.
        if first not in self._ended or self._ended[first].status in (None, -signal.SIGTERM):
            raise SetupError(
                f"rank {first}{self.where(first)} was stopped from outside, as when Slurm cancels or preempts a job "
                f"or loses a node.\n{excerpt(self._log)}"
            )
        return first if first < self._expected else noticed

    def launched(self) -> list[int]:
        return sorted(self._reapers)

    def where(self, rank: int) -> str:
        return f" on {self._launcher.nodes[rank]}"

    def _arrival(self) -> Connection | None:
        with contextlib.suppress(queue.Empty):
            return self._arrivals.get(timeout=POLL_SECONDS)
        return None

    def _given_up(self) -> str | None:
        if failed := self._failed_ranks():
            why = f"rank {failed[0]}{self.where(failed[0])} ended before it could report."
        elif self.tree.root.poll() is not None:
            why = "srun could not start the worker."
        else:
            return None
        mpi = self._launcher.mpi
        if mpi == NO_MPI:
            return why
        return f"{why} Does this environment's MPI work with `srun --mpi={mpi}`? --mpi names another type."

    def _failed_ranks(self) -> list[int]:
        """In the order in which we heard of them."""
        return [rank for rank, ended in list(self._ended.items()) if ended.status != 0]

    def _greet(self, hello: Hello, link: Connection) -> None:
        super()._greet(hello, link)
        self._meeting = hello.meeting or self._meeting

    def _admit(self, link: Connection) -> None:
        """Take a new link, in a thread of its own. Its first message says whether a reaper or a rank has called."""
        with contextlib.suppress(EOFError, OSError):
            first = link.recv()
            if isinstance(first, ReaperReady):
                self._listen_to(first.rank, link)
            else:
                self._arrivals.put(link)

    def _listen_to(self, rank: int, reaper: Connection) -> None:
        """Record what a reaper reports until its link closes. Other threads copy these dicts to loop over them."""
        self._reapers[rank] = reaper
        if self._ending:
            hang_up(reaper)
        try:
            while True:
                news = reaper.recv()
                if isinstance(news, Ended):
                    self._ended[rank] = news
                else:
                    self._usage[rank] = news
        finally:
            del self._reapers[rank]
            reaper.close()
