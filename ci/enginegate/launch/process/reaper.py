"""The program that stands between the controller and each command that it launches.

It adopts the command's orphans, so nothing escapes by forking, calling setsid or clearing its environment. When the
command exits, or the controller closes the pipe or dies, it ends them all, removes what they left, and exits as the
command did.
"""

import contextlib
import ctypes
import json
import os
import resource
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence

import psutil

from enginegate.launch.messages import SCRATCH
from enginegate.launch.process.segments import Segments

GRACE_SECONDS = 2.0
_POLL_SECONDS = 0.1
_PR_SET_CHILD_SUBREAPER = 36
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Reaper:
    def __init__(self, command: list[str], environment: dict[str, str], inherited: Sequence[int] = ()) -> None:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, *_STOPS):
            signal.signal(number, lambda *_: None)
        self._segments = Segments(descendants, environment.get(SCRATCH))
        # In a group of its own, so that a command that signals its group does not hit its keeper.
        self._command = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            start_new_session=True,
            pass_fds=inherited,
        )
        self.status: int | None = None

    def watch(self, controller: int) -> bool:
        """Until the command exits or we are told to stop. True if, before that, the controller spoke or hung up."""
        while self._reap() and self.status is None:
            ready = select.select([controller, self._signals, *self._segments.alarms], [], [], _POLL_SECONDS)[0]
            if self._signals in ready and set(os.read(self._signals, 4096)) & set(_STOPS):
                return False
            if controller in ready:
                return True
            self._segments.attribute()
        return False

    def linger(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and self._reap() and self.status is None:
            select.select(self._segments.alarms, [], [], _POLL_SECONDS)
            self._segments.attribute()

    def end(self) -> None:
        _signal_all(signal.SIGSTOP)  # or one could make a segment between our look and its death
        self._segments.attribute()
        _signal_all(signal.SIGTERM)
        _signal_all(signal.SIGCONT)
        started = time.monotonic()
        # A process stuck in a driver outlives SIGKILL, so this has to give up in the end.
        while self._reap() and (waited := time.monotonic() - started) < 3 * GRACE_SECONDS:
            if waited > GRACE_SECONDS:
                _signal_all(signal.SIGKILL)
            select.select(self._segments.alarms, [], [], 0.02)
            self._segments.attribute()
        self._segments.attribute()
        self._segments.remove()

    def _reap(self) -> bool:
        """Collect the dead, and say whether anything still lives."""
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] == self._command.pid:
                    self.status = os.waitstatus_to_exitcode(child[1])
        except ChildProcessError:
            return False
        return True


def descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def _signal_all(number: int) -> None:
    for process in descendants():
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _answer(errno: int | None) -> None:
    with contextlib.suppress(OSError):  # the controller may be dead already
        os.write(sys.stdout.fileno(), f"{errno or 0}\n".encode())


def main(command: list[str], environment: dict[str, str], folders: list[str], linger: float) -> int:
    try:
        for folder in folders:
            os.mkdir(folder, 0o700)  # noqa: PTH102 - pathlib would slow every launch
        keeper = Reaper(command, environment)
    except OSError as error:
        _answer(error.errno)
        return 127
    else:
        _answer(None)
        keeper.watch(sys.stdin.fileno())
        keeper.linger(linger)
        keeper.end()
        return -signal.SIGKILL if keeper.status is None else keeper.status
    finally:
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    orders = sys.stdin.readline()
    status = main(**json.loads(orders)) if orders.endswith("\n") else 1
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)
