"""The controller's end of one mpirun job.

Each rank has its own socket. Idle ranks then sleep, where an MPI broadcast would spin, and the first socket
to close names the first rank to die.
"""

import contextlib
import json
import os
import shlex
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil

from enginegate.errors import INSTALL_HINT, GateError, SetupError
from enginegate.launch.messages import ORDERS, Call, Hello, Raised
from enginegate.launch.mpirun import Mpirun, find_mpirun
from enginegate.launch.process import ProcessTree, tail

START_SECONDS = 120.0
_ECHO_SECONDS = 0.5
_LONGEST_SOCKET_FOLDER = 60


class WorkerLost(GateError):
    """A rank raised, died or missed its deadline. The whole job has been ended."""


class Worker:
    def __init__(
        self,
        ranks: int,
        log_prefix: Path,
        environment: Mapping[str, str] | None = None,
        preload: Sequence[str] = (),
        launcher: Mpirun | None = None,
        wrapper: Sequence[str] = (),
    ) -> None:
        """Start the ranks without waiting for them, so that several workers can start at once.

        A `wrapper` keeps the ranks for its own engine, and runs our program once, outside MPI, to drive them.
        """
        launcher = launcher or find_mpirun()
        self.ranks, self.driven, self.alive = 1 if wrapper else ranks, bool(wrapper), True
        self._log_prefix = log_prefix.absolute()
        self._links: dict[int, Connection] = {}
        self._pids: dict[int, int] = {}
        log_prefix.parent.mkdir(parents=True, exist_ok=True)

        short = len(tempfile.gettempdir()) < _LONGEST_SOCKET_FOLDER
        self._scratch = tempfile.TemporaryDirectory(prefix="enginegate-", dir=None if short else "/tmp")
        address = f"{self._scratch.name}/socket"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(address)
        self._listener.listen(ranks)

        python = Path(sys.executable)
        program = [*wrapper, python.name if wrapper else str(python), "-u", "-m", "enginegate.launch.rank"]
        command = launcher.command(ranks, program)
        defaults = {
            "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // ranks)),
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "TOKENIZERS_PARALLELISM": "false",
        }
        variables = defaults | launcher.environment(os.environ) | dict(environment or {})
        orders = {"address": address, "log_prefix": str(self._log_prefix), "expected": self.ranks}
        variables[ORDERS] = json.dumps(orders | {"in_mpi": not wrapper, "preload": list(preload)})
        # Wrappers and engines call `python3` and their own commands by name.
        variables["PATH"] = os.pathsep.join((str(python.parent), variables.get("PATH", os.defpath)))
        # peft walks a set of adapter names. Ranks that hash differently would pair the wrong collectives.
        variables["PYTHONHASHSEED"] = "0"
        # Whatever MPI and the ranks leave in their temporary folder goes when the worker does.
        variables["ENGINEGATE_SCRATCH"] = variables["OMPI_MCA_orte_tmpdir_base"] = self._scratch.name
        variables["PRTE_MCA_prte_tmpdir_base"] = self._scratch.name
        self.log().write_text(shlex.join(command) + "\n")
        self._tree = ProcessTree(command, variables, self.log())

    def log(self, rank: int | None = None) -> Path:
        return Path(f"{self._log_prefix}.{'mpirun' if rank is None else f'rank{rank}'}.log")

    @property
    def pids(self) -> list[int]:
        return [pid for _, pid in sorted(self._pids.items())]

    def processes(self) -> list[psutil.Process]:
        """Everything that this job has started and that still runs."""
        return self._tree.members()

    def call(self, function: str, *arguments: Any, timeout: float) -> list[Any]:
        """Run `module:function` on every rank and return the results in rank order."""
        if not self.alive:
            raise WorkerLost("the worker has already ended")
        try:
            self._connect()
            for link in self._links.values():
                with contextlib.suppress(OSError):  # a dead rank is reported when its answer is read
                    link.send(Call(function, arguments))
            return self._collect(timeout)
        except BaseException:
            # The other ranks may be stuck in a collective, so no failure leaves a worker fit for use.
            self._end(patience=0)
            raise

    def close(self) -> None:
        for link in self._links.values():
            with contextlib.suppress(OSError):
                link.send(None)
        self._end(patience=10 if self._links else 0)

    def _end(self, patience: float) -> None:
        if self.alive:
            self.alive = False
            self._tree.end(patience)
            for link in self._links.values():
                link.close()
            self._listener.close()
            self._scratch.cleanup()

    def _connect(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while len(self._links) < self.ranks:
            if wait([self._listener], timeout=0.1):
                link = Connection(self._listener.accept()[0].detach())
                with contextlib.suppress(EOFError, OSError):  # mpirun's own exit follows, and says more
                    hello: Hello = link.recv()
                    if hello.problem:
                        raise SetupError(hello.problem)
                    self._links[hello.rank], self._pids[hello.rank] = link, hello.pid
            elif self._tree.root.poll() is not None:
                raise SetupError(f"mpirun could not start the worker. {INSTALL_HINT}\n{self._excerpt(None)}")
            elif time.monotonic() > deadline:
                raise SetupError(f"the worker did not start within {START_SECONDS:g} s.\n{self._excerpt(None)}")

    def _collect(self, timeout: float) -> list[Any]:
        deadline = time.monotonic() + timeout
        waiting: dict[Any, int] = {link: rank for rank, link in sorted(self._links.items())}
        results: dict[int, Any] = {}
        raised: int | None = None
        while waiting and (ready := wait(list(waiting), timeout=max(0.0, deadline - time.monotonic()))):
            for rank in [waiting.pop(link) for link in ready]:
                try:
                    results[rank] = self._links[rank].recv()
                except (EOFError, OSError):
                    raise self._died(rank) from None
                if isinstance(results[rank], Raised) and raised is None:
                    # This may only be the echo of another rank's death, which then outranks it.
                    raised, deadline = rank, time.monotonic() + _ECHO_SECONDS
        if raised is not None:
            raise results[raised].explained or WorkerLost(
                f"rank {raised} of {self.ranks} raised {results[raised].summary}\n{self._excerpt(raised)}"
            )
        if waiting:
            raise self._timed_out(sorted(waiting.values()), timeout)
        return [results[rank] for rank in range(self.ranks)]

    def _died(self, rank: int) -> WorkerLost:
        self._end(patience=2)  # mpirun then has time to log the signal
        return WorkerLost(f"rank {rank} of {self.ranks} died.\n{self._excerpt(rank)}\n{self._excerpt(None)}")

    def _timed_out(self, silent: list[int], timeout: float) -> WorkerLost:
        for process in self._tree.members():
            if process.pid in (self._pids[rank] for rank in silent):
                process.send_signal(signal.SIGUSR1)  # the rank writes its stack to its log
        time.sleep(0.3)
        return WorkerLost(
            f"rank {', '.join(map(str, silent))} of {self.ranks} missed the deadline of {timeout:g} s. "
            "If the work is only slow, raise the timeout.\n" + "\n".join(map(self._excerpt, silent))
        )

    def _excerpt(self, rank: int | None) -> str:
        return f"--- end of {self.log(rank)} ---\n{tail(self.log(rank))}"
