"""One start of a worker: its processes, its private folders, and a socket to each rank."""

import contextlib
import json
import os
import shlex
import socket
import sys
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil

from enginegate.errors import INSTALL_HINT, SetupError
from enginegate.launch.messages import ORDERS, Hello, launcher_log, rank_log, scratch_variables
from enginegate.launch.mpirun import Mpirun
from enginegate.launch.process.postmortem import excerpt, first_to_die, kills_for_memory, request_stacks
from enginegate.launch.process.progress import Usage, usage_of
from enginegate.launch.process.tree import ProcessTree, await_gpu_release, private_folders

START_SECONDS = 120.0
"""How long the ranks get to report."""
POLL_SECONDS = 0.1


class NotStarted(SetupError):
    """The ranks never reported. No engine was involved, so another try can hide nothing."""


class RankGroup(ABC):
    """The ranks of one launch, as the controller sees them. There is a subclass for each launcher."""

    tree: ProcessTree
    """What the launch runs on this host."""

    def __init__(self, ranks: int, log_prefix: Path, preload: Sequence[str], wrapper: Sequence[str]) -> None:
        self.links: dict[int, Connection] = {}
        self.pids: dict[int, int] = {}
        """By rank, like `links`. Each is a pid on that rank's own host."""
        self.on_gpu_still: set[int] = set()
        """Processes that the driver lists although the group has ended."""
        self._expected = 1 if wrapper else ranks
        """How many ranks will report. A wrapper runs our program only once."""
        self._log_prefix = log_prefix
        self._log = launcher_log(log_prefix)
        self._name = f"enginegate-{uuid.uuid4().hex[:12]}"
        python = Path(sys.executable).name if wrapper else str(Path(sys.executable))
        self._program = [*wrapper, python, "-u", "-m", "enginegate.launch.rank"]
        self._orders = {"log_prefix": str(log_prefix), "expected": self._expected, "preload": list(preload)}

    def connect(self) -> None:
        """Wait until every rank has reported."""
        deadline = time.monotonic() + START_SECONDS
        while len(self.links) < self._expected:
            if link := self._arrival():
                with contextlib.suppress(EOFError, OSError):  # the launcher's own exit follows, and says more
                    if link.poll(START_SECONDS):
                        self._greet(link.recv(), link)
            elif why := self._given_up():
                raise NotStarted(f"{why}\n{excerpt(self._log)}")
            elif time.monotonic() > deadline:
                raise NotStarted(f"the worker did not start within {START_SECONDS:g} s.\n{excerpt(self._log)}")

    @abstractmethod
    def end(self, patience: float) -> None:
        """Give the ranks `patience` seconds to exit by themselves, then end all that is left."""

    @abstractmethod
    def usage(self) -> Usage:
        """The usage of all the group's processes, wherever they are."""

    @abstractmethod
    def kills_for_memory(self) -> int:
        """A count that grows when a kernel under this group kills for lack of memory."""

    @abstractmethod
    def ask_for_stacks(self) -> Collection[int]:
        """Make the ranks write their stacks to their logs. Returns those that were reached."""

    @abstractmethod
    def first_to_die(self, noticed: int) -> int:
        """The rank to blame, once the group has ended. `noticed` is the one whose socket we first found closed."""

    @abstractmethod
    def launched(self) -> list[int]:
        """The ranks that the launcher has running, which a wrapper does not let us ask."""

    def where(self, rank: int) -> str:
        """Words to follow a rank's number in a message."""
        return ""

    @abstractmethod
    def _arrival(self) -> Connection | None:
        """Wait a moment for the next rank."""

    @abstractmethod
    def _given_up(self) -> str | None:
        """Why no more ranks will come. None while they still may."""

    def _greet(self, hello: Hello, link: Connection) -> None:
        if hello.problem:
            raise SetupError(hello.problem)
        self.links[hello.rank] = link
        self.pids[hello.rank] = hello.pid

    def _variables(self, given: Mapping[str, str], ranks_on_a_host: int, **orders: Any) -> dict[str, str]:
        """The environment of the ranks. `orders` are further arguments of `rank.main`."""
        cores = len(os.sched_getaffinity(0))
        defaults = {
            "OMP_NUM_THREADS": str(max(1, cores // ranks_on_a_host)),
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "TOKENIZERS_PARALLELISM": "false",
        }
        variables = defaults | dict(given) | {ORDERS: json.dumps(self._orders | orders)}
        # Wrappers and engines call `python3` and their own commands by name.
        own_programs = str(Path(sys.executable).parent)
        variables["PATH"] = os.pathsep.join([own_programs, variables.get("PATH", os.defpath)])
        # peft walks a set of adapter names. Ranks that hash differently would pair the wrong collectives.
        variables["PYTHONHASHSEED"] = "0"
        return variables

    def _start(
        self, command: Sequence[str], variables: Mapping[str, str], folders: Sequence[Path] = (), linger: float = 0
    ) -> None:
        try:
            with self._log.open("a") as log:
                print(shlex.join(command), file=log)
            self.tree = ProcessTree(command, variables, self._log, folders, linger)
        except OSError as error:
            raise SetupError(f"cannot start a worker: {error}") from None


class MpiRankGroup(RankGroup):
    """Ranks that mpirun starts, all on this host."""

    def __init__(
        self,
        ranks: int,
        log_prefix: Path,
        environment: Mapping[str, str],
        preload: Sequence[str],
        launcher: Mpirun,
        wrapper: Sequence[str],
    ) -> None:
        super().__init__(ranks, log_prefix, preload, wrapper)
        self._on_gpu = bool(environment.get("CUDA_VISIBLE_DEVICES"))
        scratch, shared_memory = private_folders(self._name)
        address = str(scratch / "socket")
        given = launcher.rank_environment(os.environ) | launcher.folders(scratch, shared_memory) | dict(environment)
        variables = self._variables(given, ranks, address=address, in_mpi=not wrapper)
        variables |= scratch_variables(scratch)
        folders = list({scratch, shared_memory})  # they may be the same
        self._start(launcher.command(ranks, self._program), variables, folders)
        self._listener = socket.socket(socket.AF_UNIX)
        with contextlib.suppress(FileNotFoundError):  # mpirun has given up already, which `connect` reports
            self._listener.bind(address)
            self._listener.listen(ranks)

    def end(self, patience: float) -> None:
        gpu_users: set[int] = set()
        if self._on_gpu:
            gpu_users = {process.pid for process in self.tree.members()} | set(self.pids.values())
        self.tree.end(patience)
        for link in self.links.values():
            link.close()
        self._listener.close()
        self.on_gpu_still = await_gpu_release(gpu_users)

    def usage(self) -> Usage:
        return usage_of(self.tree.members())

    def kills_for_memory(self) -> int:
        return kills_for_memory()

    def ask_for_stacks(self) -> Collection[int]:
        alive = {process.pid: process for process in self.tree.members()}
        reached = [rank for rank, pid in self.pids.items() if pid in alive]
        for rank in reached:
            request_stacks(alive[self.pids[rank]])
        return reached

    def first_to_die(self, noticed: int) -> int:
        rank_logs = {rank: rank_log(self._log_prefix, rank) for rank in self.pids}
        return first_to_die(self._log, rank_logs, self.pids, noticed)

    def launched(self) -> list[int]:
        ranks = set()
        for process in self.tree.members():
            with contextlib.suppress(psutil.Error):
                variables = process.environ()
                if rank := variables.get("OMPI_COMM_WORLD_RANK") or variables.get("PMI_RANK"):
                    ranks.add(int(rank))
        return sorted(ranks)

    def _arrival(self) -> Connection | None:
        is_bound = bool(self._listener.getsockname())
        if is_bound and wait([self._listener], timeout=POLL_SECONDS):
            caller, _ = self._listener.accept()
            return Connection(caller.detach())
        return None

    def _given_up(self) -> str | None:
        if self.tree.root.poll() is None:
            return None
        return f"mpirun could not start the worker. {INSTALL_HINT}"
