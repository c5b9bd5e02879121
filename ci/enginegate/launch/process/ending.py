"""Ends processes: TERM, a grace period, then KILL.

Callers name only processes that we started. A `psutil.Process` remembers when its process began, so a signal through
it never hits a later process with the same pid. The reaper imports this at every launch, so it must stay light.
"""

import contextlib
import signal
import time
from collections.abc import Callable, Iterable, Sequence

import psutil

GRACE_SECONDS = 2.0
"""Between TERM and KILL."""
_KILL_AGAIN_SECONDS = 0.02
_POLL_SECONDS = 0.05


def terminate_then_kill(
    send: Callable[[int], None], wait: Callable[[float], bool], *, grace: float, after_kill: float
) -> bool:
    """Send TERM, and KILL if anything is left after `grace` seconds. Returns whether it came to KILL.

    `send` signals the processes that are left. `wait` waits for them for at most some seconds, and says whether all
    have ended. A process stuck in a driver outlives KILL, so this gives up `after_kill` seconds later.
    """
    send(signal.SIGTERM)
    if wait(grace):
        return False
    deadline = time.monotonic() + after_kill
    send(signal.SIGKILL)
    while time.monotonic() < deadline and not wait(_KILL_AGAIN_SECONDS):
        send(signal.SIGKILL)  # `send` may find a process that was forked since
    return True


def end_all(processes: Sequence[psutil.Process], grace: float = GRACE_SECONDS, *, reap: bool = True) -> None:
    """End exactly these processes, and wait for them.

    With `reap`, collect those that are our children, and wait until the others have been collected. Without it a
    zombie counts as ended, and a `Popen` can still read its child's exit status.
    """
    left = list(processes)

    def send(number: int) -> None:
        signal_all(left, number)

    def wait(seconds: float) -> bool:
        nonlocal left
        if reap:
            _, left = psutil.wait_procs(left, timeout=seconds)
        else:
            wait_until(lambda: not any(map(_is_alive, left)), seconds, lambda: time.sleep(_POLL_SECONDS))
            left = [process for process in left if _is_alive(process)]
        return not left

    terminate_then_kill(send, wait, grace=grace, after_kill=grace)


def signal_all(processes: Iterable[psutil.Process], number: int) -> None:
    """Signal each process that is still there."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def wait_until(done: Callable[[], bool], seconds: float, pause: Callable[[], None]) -> bool:
    """Call `pause` again and again until `done`. False if the time ran out first."""
    deadline = time.monotonic() + seconds
    while not done():
        if time.monotonic() >= deadline:
            return False
        pause()
    return True


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
