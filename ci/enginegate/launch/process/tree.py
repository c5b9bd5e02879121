"""A launched command and everything that it started."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
import weakref
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import psutil

from enginegate.launch.process import segments
from enginegate.launch.process.reaper import GRACE_SECONDS

MARKER = "ENGINEGATE_LAUNCH"
RUN_MARKER = "ENGINEGATE_RUN"
"""Inherited by what a test starts on its own, and by nothing that has a keeper."""
HELD_LOCKS: set[int] = set()
"""Open lock files that each launch shares, so that a lock outlasts a killed controller until its workers are gone."""
_RELEASE_SECONDS = 10.0
_LONGEST_SOCKET_FOLDER = 60
_WATCHING_US: "weakref.WeakSet[subprocess.Popen[bytes]]" = weakref.WeakSet()


class ProcessTree:
    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        log: Path,
        folders: Sequence[Path] = (),
        linger: float = 0,
    ) -> None:
        """`folders` are made before the command starts, and removed after its last process, however that comes.

        A command that ends by itself once we are gone is given `linger` seconds for that, before any signal.
        """
        self._marker = uuid.uuid4().hex
        with log.open("ab") as output:
            self.root = start_module(
                "enginegate.launch.process.reaper", locks=HELD_LOCKS, stdout=subprocess.PIPE, stderr=output.fileno()
            )
        """Exits as the command did, once nothing that the command started is left."""
        assert self.root.stdin and self.root.stdout
        marks = {MARKER: self._marker, RUN_MARKER: ""}
        orders = {"command": command, "environment": {**environment, **marks}, "folders": folders, "linger": linger}
        with self.root.stdout as answer:
            self.root.stdin.write(json.dumps(orders, default=str).encode() + b"\n")
            self.root.stdin.flush()
            errno = int(answer.readline() or 0)
        if errno:
            self.end()
            raise OSError(errno, os.strerror(errno), command[0])

    def members(self) -> list[psutil.Process]:
        if self.root.poll() is None:
            with contextlib.suppress(psutil.Error):
                return psutil.Process(self.root.pid).children(recursive=True)
        return _marked(MARKER, self._marker)  # in case the keeper itself was killed

    def end(self, patience: float = 0) -> None:
        """Wait `patience` seconds for a clean exit, then TERM, then KILL."""
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.root.wait(patience)
        finally:
            _dismiss(self.root)
        end_all(self.members())


def _dismiss(keeper: "subprocess.Popen[bytes]") -> None:
    assert keeper.stdin
    with contextlib.suppress(OSError):
        keeper.stdin.close()
    with contextlib.suppress(subprocess.TimeoutExpired):
        keeper.wait(4 * GRACE_SECONDS)


def private_folders(name: str) -> tuple[Path, Path]:
    """For a launch's files and sockets, and for its shared memory. Neither is made."""
    scratch = Path(tempfile.gettempdir() if len(tempfile.gettempdir()) < _LONGEST_SOCKET_FOLDER else "/tmp") / name
    return scratch, segments.FOLDER / name if os.access(segments.FOLDER, os.W_OK) else scratch


def await_gpu_release(pids: set[int]) -> set[int]:
    """The driver charges a process for its memory for a while after it is gone. Returns those that it never lets go."""
    from enginegate.plan.machine import gpu_processes

    deadline = time.monotonic() + _RELEASE_SECONDS
    while (pids := pids and pids & gpu_processes()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return pids


def start_module(
    module: str, *arguments: str, locks: Iterable[int], stdout: int, stderr: int
) -> "subprocess.Popen[bytes]":
    """Start one of our own small programs, out of reach of a signal to our group, with a pipe to its input."""
    paths = [str(Path(__file__).parents[3]), *(str(Path(path).absolute()) for path in sys.path if path)]
    program = subprocess.Popen(
        [sys.executable, "-S", "-m", module, *arguments],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), RUN_MARKER: ""},
        stdin=subprocess.PIPE,
        start_new_session=True,
        stdout=stdout,
        stderr=stderr,
        pass_fds=tuple(locks),
    )
    _WATCHING_US.add(program)
    return program


def _drop_pipes() -> None:
    """Those programs learn of our death when their pipe closes, which a fork of ours would prevent."""
    for program in _WATCHING_US:
        if program.stdin:
            program.stdin.close()


os.register_at_fork(after_in_child=_drop_pipes)


def strays(mark: str | None, children: Sequence[psutil.Process] = ()) -> list[psutil.Process]:
    """What a run's tests started and have not ended. A child may have been given an environment with no mark."""
    suspects, found = _marked(RUN_MARKER, mark) if mark else [], []
    # An interrupt can land while a launch starts or ends. Its keeper is no test's, and must finish its work.
    keepers = {own.pid: own for own in _WATCHING_US if own.pid in [child.pid for child in children]}
    for keeper in keepers.values():
        _dismiss(keeper)
    for child in (child for child in children if child.pid not in keepers):
        with contextlib.suppress(psutil.Error):
            suspects += [child, *child.children(recursive=True)]
    for process in dict.fromkeys(suspects):
        with contextlib.suppress(psutil.Error):
            command = " ".join(process.cmdline())
            # A zombie has no command. The resource tracker is Python's own, and leaves when we do.
            found += [process] * (bool(command) and "multiprocessing.resource_tracker" not in command)
    return found


def _marked(variable: str, value: str) -> list[psutil.Process]:
    """This user's other processes that inherited a value from us."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.uids().real == os.getuid() and process.environ().get(variable) == value:
                found.append(process)
    return [process for process in found if process.pid != os.getpid()]


def end_all(processes: Sequence[psutil.Process]) -> None:
    for stop in (psutil.Process.terminate, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                stop(process)
        processes = psutil.wait_procs(processes, timeout=GRACE_SECONDS)[1]


def tail(log: Path, lines: int = 25) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - 16_000))
            return "\n".join(file.read().decode(errors="replace").splitlines()[-lines:])
    except OSError:
        return ""
