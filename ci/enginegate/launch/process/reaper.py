"""The program that stands between the controller and each command that it launches.

It adopts the command's orphans, so nothing escapes by forking, calling setsid or clearing its environment. When the
command exits, or the controller closes the pipe or dies, it ends them all, removes what they left, and exits as the
command did.
"""

import contextlib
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
from typing import NoReturn

import psutil

from enginegate.launch.messages import SCRATCH
from enginegate.launch.process.ending import GRACE_SECONDS, signal_all, terminate_then_kill, wait_until
from enginegate.launch.process.parent import adopt_orphans
from enginegate.launch.process.segments import Segments
from enginegate.launch.process.signals import STOP_SIGNALS, swallow_signals

NOT_STARTED = 127
"""The exit status for a command that could not be started, as a shell gives for one that it cannot find."""
_POLL_SECONDS = 0.1
_ENDING_POLL_SECONDS = 0.02


class Reaper:
    """Runs a command as a child of this process, and ends it with all its descendants."""

    def __init__(self, command: list[str], environment: dict[str, str], inherited: Sequence[int] = ()) -> None:
        """`inherited` are file descriptors that the command keeps."""
        adopt_orphans()
        # Python writes the number of each signal that it catches to this pipe, which wakes `watch`.
        self._signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        swallow_signals([signal.SIGCHLD, *STOP_SIGNALS])
        self._segments = Segments(descendants, environment.get(SCRATCH))
        # In a group of its own, so that a command that signals its group does not hit its reaper.
        self._command = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            start_new_session=True,
            pass_fds=inherited,
        )
        self.status: int | None = None
        """The command's exit status once it has ended. Negative for a signal."""

    def watch(self, controller: int) -> bool:
        """Wait until the command exits or we are told to stop. True if the controller spoke or hung up before that."""
        while self._command_runs():
            ready, _, _ = select.select([controller, self._signals, *self._segments.alarms], [], [], _POLL_SECONDS)
            if self._signals in ready and self._told_to_stop():
                return False
            if controller in ready:
                return True
            self._segments.attribute()
        return False

    def linger(self, seconds: float) -> None:
        """Give the command this long to end by itself."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and self._command_runs():
            self._watch_segments(_POLL_SECONDS)

    def end(self) -> None:
        """End every descendant, and remove the shared memory that they made."""
        signal_all(descendants(), signal.SIGSTOP)  # or one could make a segment between our look and its death
        self._segments.attribute()
        terminate_then_kill(self._send, self._wait_for_all, grace=GRACE_SECONDS, after_kill=2 * GRACE_SECONDS)
        self._segments.attribute()
        self._segments.remove()

    def _send(self, number: int) -> None:
        signal_all(descendants(), number)
        if number == signal.SIGTERM:
            signal_all(descendants(), signal.SIGCONT)  # `end` has stopped them

    def _wait_for_all(self, seconds: float) -> bool:
        return wait_until(lambda: not self._reap(), seconds, lambda: self._watch_segments(_ENDING_POLL_SECONDS))

    def _watch_segments(self, seconds: float) -> None:
        """Pause for this long or until a segment appears, then note which segments are ours."""
        select.select(self._segments.alarms, [], [], seconds)
        self._segments.attribute()

    def _told_to_stop(self) -> bool:
        caught = os.read(self._signals, 4096)
        return any(number in STOP_SIGNALS for number in caught)

    def _command_runs(self) -> bool:
        return self._reap() and self.status is None

    def _reap(self) -> bool:
        """Collect the dead, and say whether anything still lives."""
        while True:
            try:
                pid, wait_status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid == self._command.pid:
                self.status = os.waitstatus_to_exitcode(wait_status)


def descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def main(command: list[str], environment: dict[str, str], folders: list[str], linger: float) -> int:
    """Carry out the orders of a `ProcessTree`. Returns the command's exit status."""
    try:
        for folder in folders:
            os.mkdir(folder, 0o700)  # noqa: PTH102 - pathlib would slow every launch
        reaper = Reaper(command, environment)
    except OSError as error:
        _answer(error.errno)
        return NOT_STARTED
    else:
        _answer(None)
        reaper.watch(sys.stdin.fileno())
        reaper.linger(linger)
        reaper.end()
        return -signal.SIGKILL if reaper.status is None else reaper.status
    finally:
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)


def _answer(errno: int | None) -> None:
    """Tell the controller why the command did not start, or 0 if it did."""
    with contextlib.suppress(OSError):  # the controller may be dead already
        os.write(sys.stdout.fileno(), f"{errno or 0}\n".encode())


def _exit_as(status: int) -> NoReturn:
    """Exit with a status, or if it is negative die of that signal, without a core dump."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


if __name__ == "__main__":
    orders = sys.stdin.readline()
    if not orders.endswith("\n"):  # the controller hung up before it had given them
        _exit_as(1)
    _exit_as(main(**json.loads(orders)))
