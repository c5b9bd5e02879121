"""The signals that tell one of our processes to stop, and the handlers for them.

nox imports this before any dependency is installed, so it may use only the standard library and `parent`.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Mapping
from types import FrameType

from enginegate.launch.process.parent import wait_for_exit

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
PARENT_VARIABLE = "ENGINEGATE_PARENT"
"""Holds the pid of the nox that started this command."""

Handler = Callable[[int, FrameType | None], object]
PreviousHandlers = Mapping[int, Handler | int | None]
"""By signal, as `signal.signal` returns them."""


def handle_stop_signals(handler: Handler) -> PreviousHandlers:
    """Call `handler` on each stop signal, except one that nohup or a shell has set to be ignored.

    TERM is always handled, because that is how we stop our own processes.
    """
    heard = [
        number for number in STOP_SIGNALS if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN
    ]
    return set_handlers(heard, handler)


def swallow_signals(numbers: Iterable[int]) -> None:
    """Catch these signals and do nothing. Unlike SIG_IGN, that is not inherited by the programs that we start."""
    set_handlers(numbers, lambda *_: None)


def set_handlers(numbers: Iterable[int], handler: Handler) -> PreviousHandlers:
    """Call `handler` on each of these signals, also on one that was ignored."""
    return {number: signal.signal(number, handler) for number in numbers}


def restore_handlers(previous: PreviousHandlers) -> None:
    for number, handler in previous.items():
        signal.signal(number, handler)


def interrupted_by(number: int) -> str:
    """The reason that a report gives for a run that this signal stopped."""
    return f"the run was interrupted by {signal.Signals(number).name}"


def follow_parent(variable: str = PARENT_VARIABLE) -> None:
    """Send this process TERM once the process whose pid is in an environment variable has ended.

    A signal to make or nox alone never reaches the command that they run.
    """
    # Removed, because what we submit to another host must not look for this process there.
    pid = os.environ.pop(variable, "")
    if pid.isdigit():
        threading.Thread(target=_stop_after, args=(int(pid),), daemon=True).start()


def _stop_after(pid: int) -> None:
    wait_for_exit(pid)
    os.kill(os.getpid(), signal.SIGTERM)
