"""The three ways in which a process notices that its parent has died, and how a parent adopts orphans.

A parent that is killed can tell nobody, so the child has to find out. Take the first way that fits:

1. `wait_for_hangup`, if the parent holds the other end of a pipe or socket. The news comes at once, also from another
   host, and the child can clean up. The reaper, the watchdog and the ranks rely on this.
2. `die_with_parent`, in a fork that has nothing to clean up or runs no code of ours. The kernel kills it. Lanes and
   the forks that tests make rely on this.
3. `wait_for_exit`, if the parent is someone else's program, of which we have only the pid. It polls. nox follows make
   in this way, and enginegate follows nox.

nox imports this before any dependency is installed, so it may use only the standard library.
"""

import ctypes
import os
import select
import signal
import time
import weakref
from pathlib import Path
from typing import IO

_LIBC = ctypes.CDLL(None)
# From linux/prctl.h.
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# Positions in /proc/PID/stat, counted from the field after the program's name.
_STATE_FIELD = 0
_START_TIME_FIELD = 19
_POLL_SECONDS = 0.25
_PIPES_TO_CHILDREN: "weakref.WeakSet[IO[bytes]]" = weakref.WeakSet()


def wait_for_hangup(descriptor: int) -> None:
    """Block until the other end of a pipe or socket is closed. Reads nothing, so another thread can go on using it.

    A program that waits for other things too, as the reaper does, adds the descriptor to its own `select` instead.
    """
    watch = select.poll()
    watch.register(descriptor, select.POLLRDHUP)  # a pipe gives POLLHUP, which is reported unasked
    watch.poll()


def close_in_forks(pipe: IO[bytes]) -> None:
    """For the parent's end of a pipe. A fork that held it open would hide the parent's death from the child."""
    _PIPES_TO_CHILDREN.add(pipe)


def _close_pipes_to_children() -> None:
    for pipe in _PIPES_TO_CHILDREN:
        pipe.close()


os.register_at_fork(after_in_child=_close_pipes_to_children)


def die_with_parent() -> None:
    """Have the kernel kill this process when the thread that forked it ends, which should be the main thread."""
    _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def wait_for_exit(pid: int) -> None:
    """Block until a process has ended. Neither its zombie nor a later process with the same pid passes for it."""
    started = _start_time(pid)
    while started is not None and _start_time(pid) == started:
        time.sleep(_POLL_SECONDS)


def _start_time(pid: int) -> int | None:
    """In clock ticks since the boot. None if the process has ended."""
    try:
        stat = Path(f"/proc/{pid}/stat").read_bytes()
    except OSError:
        return None
    # The name is in parentheses, and may itself hold spaces and parentheses.
    fields = stat.rpartition(b")")[2].split()
    if not fields or fields[_STATE_FIELD] == b"Z":
        return None
    return int(fields[_START_TIME_FIELD])


def adopt_orphans() -> None:
    """Become the parent of each descendant whose own parent dies, so that it stays among our descendants."""
    _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
