"""A launched command and everything that it started, and the search for processes that have got away."""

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
from enginegate.launch.process.ending import GRACE_SECONDS, end_all
from enginegate.launch.process.parent import close_in_forks

MARKER = "ENGINEGATE_LAUNCH"
"""Inherited by all the processes of one launch."""
RUN_MARKER = "ENGINEGATE_RUN"
"""Inherited by what a test starts on its own, and by nothing that has a reaper."""
HELD_LOCKS: set[int] = set()
"""Open lock files that each launch shares, so that a lock outlasts a killed controller until its workers are gone."""
_DISMISS_SECONDS = 4 * GRACE_SECONDS
"""How long we wait for a reaper, which gives up on its own processes after three grace periods."""
_RELEASE_SECONDS = 10.0
"""How long we wait for the GPU's driver to let go of an ended process."""
_LONGEST_SOCKET_FOLDER = 60
"""In characters. The path of a Unix socket has a short limit, and a launch's sockets lie below this folder."""
_TAIL_BYTES = 16_000
_OWN_PROGRAMS: "weakref.WeakSet[subprocess.Popen[bytes]]" = weakref.WeakSet()
"""The reapers and watchdogs that `start_module` has started."""


class ProcessTree:
    """The controller's handle on a command that runs under a reaper."""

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
            reaper = start_module(
                "enginegate.launch.process.reaper", locks=HELD_LOCKS, stdout=subprocess.PIPE, stderr=output.fileno()
            )
        self.root = reaper
        """The reaper. It exits as the command did, once nothing that the command started is left."""
        marks = {MARKER: self._marker, RUN_MARKER: ""}
        orders = {"command": command, "environment": {**environment, **marks}, "folders": folders, "linger": linger}
        if errno := self._give_orders(orders):
            self.end()
            raise OSError(errno, os.strerror(errno), command[0])

    def members(self) -> list[psutil.Process]:
        """The command and all that it has started, without the reaper."""
        if self.root.poll() is None:
            with contextlib.suppress(psutil.Error):
                return psutil.Process(self.root.pid).children(recursive=True)
        return marked_processes(MARKER, self._marker)  # in case the reaper itself was killed

    def end(self, patience: float = 0) -> None:
        """Wait `patience` seconds for a clean exit, then TERM, then KILL."""
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.root.wait(patience)
        finally:
            _dismiss(self.root)
        end_all(self.members())

    def _give_orders(self, orders: Mapping[str, object]) -> int:
        """Returns the errno with which the command failed to start, or 0."""
        assert self.root.stdin and self.root.stdout
        with self.root.stdout as answer:
            self.root.stdin.write(json.dumps(orders, default=str).encode() + b"\n")
            self.root.stdin.flush()
            return int(answer.readline() or 0)


def start_module(
    module: str, *arguments: str, locks: Iterable[int], stdout: int, stderr: int
) -> "subprocess.Popen[bytes]":
    """Start one of our own small programs, out of reach of a signal to our group.

    Its input is a pipe from us, whose closing tells it of our death.
    """
    package_folder = str(Path(__file__).parents[3])
    import_paths = [str(Path(path).absolute()) for path in sys.path if path]
    program = subprocess.Popen(
        [sys.executable, "-S", "-m", module, *arguments],
        env={**os.environ, "PYTHONPATH": os.pathsep.join([package_folder, *import_paths]), RUN_MARKER: ""},
        stdin=subprocess.PIPE,
        start_new_session=True,
        stdout=stdout,
        stderr=stderr,
        pass_fds=tuple(locks),
    )
    assert program.stdin
    close_in_forks(program.stdin)
    _OWN_PROGRAMS.add(program)
    return program


def _dismiss(reaper: "subprocess.Popen[bytes]") -> None:
    """Close a reaper's pipe, which tells it to end its command, and wait for it."""
    assert reaper.stdin
    with contextlib.suppress(OSError):
        reaper.stdin.close()
    with contextlib.suppress(subprocess.TimeoutExpired):
        reaper.wait(_DISMISS_SECONDS)


def leaked_processes(mark: str | None, children: Sequence[psutil.Process] = ()) -> list[psutil.Process]:
    """What a run's tests started and have not ended: the processes with its mark, and `children` with theirs.

    The mark is not enough, because a child may have been given an environment without it.
    """
    suspects = marked_processes(RUN_MARKER, mark) if mark else []
    # An interrupt can land while a launch starts or ends. Its reaper is no test's, and must finish its work.
    child_pids = {child.pid for child in children}
    reapers = {program.pid: program for program in _OWN_PROGRAMS if program.pid in child_pids}
    for reaper in reapers.values():
        _dismiss(reaper)
    for child in children:
        if child.pid not in reapers:
            with contextlib.suppress(psutil.Error):
                suspects += [child, *child.children(recursive=True)]
    return [process for process in dict.fromkeys(suspects) if _counts_as_leak(process)]


def _counts_as_leak(process: psutil.Process) -> bool:
    try:
        command = " ".join(process.cmdline())
    except psutil.Error:
        return False
    # A zombie has no command. The resource tracker is Python's own, and leaves when we do.
    return bool(command) and "multiprocessing.resource_tracker" not in command


def marked_processes(variable: str, value: str) -> list[psutil.Process]:
    """This user's other processes that inherited this value of an environment variable from us."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.uids().real == os.getuid() and process.environ().get(variable) == value:
                found.append(process)
    return [process for process in found if process.pid != os.getpid()]


def private_folders(name: str) -> tuple[Path, Path]:
    """The folder for a launch's files and sockets, and the one for its shared memory. Neither is made."""
    temporary = tempfile.gettempdir()
    if len(temporary) >= _LONGEST_SOCKET_FOLDER:
        temporary = "/tmp"
    scratch = Path(temporary, name)
    if os.access(segments.FOLDER, os.W_OK):
        return scratch, segments.FOLDER / name
    return scratch, scratch


def await_gpu_release(pids: set[int]) -> set[int]:
    """Wait until the driver no longer lists these ended processes. Returns those that it never lets go.

    It charges a process for its memory for a while after it is gone.
    """
    from enginegate.plan.machine import gpu_processes

    deadline = time.monotonic() + _RELEASE_SECONDS
    while pids:
        pids = pids & gpu_processes()
        if not pids or time.monotonic() >= deadline:
            break
        time.sleep(0.1)
    return pids


def tail(log: Path, lines: int = 25) -> str:
    """The last lines of a log, or nothing if it cannot be read."""
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
            text = file.read().decode(errors="replace")
    except OSError:
        return ""
    return "\n".join(text.splitlines()[-lines:])
