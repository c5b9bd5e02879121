"""One start of a worker: its processes, its private folders, and a socket to each rank."""

import contextlib
import json
import os
import shlex
import socket
import sys
import tempfile
import time
import uuid
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path

from enginegate.errors import INSTALL_HINT, SetupError
from enginegate.launch import segments
from enginegate.launch.messages import ORDERS, Hello
from enginegate.launch.mpirun import Mpirun
from enginegate.launch.postmortem import excerpt
from enginegate.launch.process import ProcessTree
from enginegate.plan.machine import gpu_processes

START_SECONDS = 120.0
_RELEASE_SECONDS = 10.0
_LONGEST_SOCKET_FOLDER = 60


class NotStarted(SetupError):
    """The ranks never reported. No engine was involved, so another try can hide nothing."""


class MpiJob:
    def __init__(
        self,
        ranks: int,
        log_prefix: Path,
        environment: Mapping[str, str],
        preload: Sequence[str],
        launcher: Mpirun,
        wrapper: Sequence[str],
    ) -> None:
        self.links: dict[int, Connection] = {}
        self.pids: dict[int, int] = {}
        self._expected, self._log = 1 if wrapper else ranks, Path(f"{log_prefix}.mpirun.log")
        self._on_gpu = bool(environment.get("CUDA_VISIBLE_DEVICES"))

        name = f"enginegate-{uuid.uuid4().hex[:12]}"
        scratch = Path(tempfile.gettempdir() if len(tempfile.gettempdir()) < _LONGEST_SOCKET_FOLDER else "/tmp") / name
        shared = segments.FOLDER / name if os.access(segments.FOLDER, os.W_OK) else scratch
        python = Path(sys.executable)
        program = [*wrapper, python.name if wrapper else str(python), "-u", "-m", "enginegate.launch.rank"]
        command = launcher.command(ranks, program)
        defaults = {
            "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // ranks)),
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "TOKENIZERS_PARALLELISM": "false",
        }
        variables = defaults | launcher.environment(os.environ) | launcher.folders(scratch, shared) | dict(environment)
        orders = {"address": str(scratch / "socket"), "log_prefix": str(log_prefix), "expected": self._expected}
        variables[ORDERS] = json.dumps(orders | {"in_mpi": not wrapper, "preload": list(preload)})
        # Wrappers and engines call `python3` and their own commands by name.
        variables["PATH"] = os.pathsep.join((str(python.parent), variables.get("PATH", os.defpath)))
        # peft walks a set of adapter names. Ranks that hash differently would pair the wrong collectives.
        variables["PYTHONHASHSEED"] = "0"
        variables["ENGINEGATE_SCRATCH"] = str(scratch)
        try:
            with self._log.open("a") as log:
                print(shlex.join(command), file=log)
            self.tree = ProcessTree(command, variables, self._log, list({scratch, shared}))
        except OSError as error:
            raise SetupError(f"cannot start a worker: {error}") from None
        self._listener = socket.socket(socket.AF_UNIX)
        with contextlib.suppress(FileNotFoundError):  # mpirun has given up already, which `connect` reports
            self._listener.bind(str(scratch / "socket"))
            self._listener.listen(ranks)

    def connect(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while len(self.links) < self._expected:
            if self._listener.getsockname() and wait([self._listener], timeout=0.1):
                link = Connection(self._listener.accept()[0].detach())
                with contextlib.suppress(EOFError, OSError):  # mpirun's own exit follows, and says more
                    hello: Hello | None = link.recv() if link.poll(START_SECONDS) else None
                    if hello and hello.problem:
                        raise SetupError(hello.problem)
                    if hello:
                        self.links[hello.rank], self.pids[hello.rank] = link, hello.pid
            elif self.tree.root.poll() is not None:
                raise NotStarted(f"mpirun could not start the worker. {INSTALL_HINT}\n{excerpt(self._log)}")
            elif time.monotonic() > deadline:
                raise NotStarted(f"the worker did not start within {START_SECONDS:g} s.\n{excerpt(self._log)}")

    def end(self, patience: float) -> None:
        ours = {process.pid for process in self.tree.members()} | set(self.pids.values()) if self._on_gpu else set()
        self.tree.end(patience)
        for link in self.links.values():
            link.close()
        self._listener.close()
        # The driver charges a process for its memory for a while after it is gone.
        deadline = time.monotonic() + _RELEASE_SECONDS
        while ours and ours & gpu_processes() and time.monotonic() < deadline:
            time.sleep(0.1)
