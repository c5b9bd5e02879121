"""What a worker's logs and the kernel say about a failure."""

import contextlib
import re
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import psutil

from enginegate.launch.messages import STACKS_SIGNAL
from enginegate.launch.process.tree import tail

_ANSWER_SECONDS = 2.0
"""How long the ranks get to write their stacks."""
_LONGEST_DUMP_BYTES = 2**20
_THREADS_SHOWN = 4
_FRAMES_SHOWN = 12
_OWN_THREADS = ("in report_movement", "in _exit_with_controller")
"""How a frame ends in the threads that `launch.rank` starts, which are left out."""
_LAUNCHER_LINES = 60
"""How far back in a launcher's log we look for the process that it blames."""
_BLAMED_PID = r"process rank \d+ with PID (\d+)|PID (\d+) RUNNING AT"
_MPICH_BLAMES_A_KILLED_RANK = r"RUNNING AT \S+\s+=\s+EXIT CODE: 9\b"
_CRASH = "Fatal Python error"
"""How faulthandler begins its report of a segfault, an abort or the like."""
_CRASH_LINES = 2000
"""How far back in a log we look for that, as every thread's stack follows it. `tail` also limits the bytes."""


def excerpt(log: Path) -> str:
    """The end of a log under a heading, for a message."""
    return f"--- end of {log} ---\n{tail(log)}"


def first_to_die(log: Path, rank_logs: Mapping[int, Path], pids: Mapping[int, int], noticed: int) -> int:
    """The rank that ended a job, by the launcher's `log`. `noticed` is the one whose socket we first found closed.

    After one death the launcher stops the rest. If we were not looking just then, it knows better who was first.
    But MPICH now and then names a rank that it has killed itself.
    """
    one_line = " ".join(tail(log, _LAUNCHER_LINES).split())
    blamed = _blamed_by_launcher(one_line, pids, noticed)
    if not re.search(_MPICH_BLAMES_A_KILLED_RANK, one_line):
        return blamed
    for rank, rank_log in sorted(rank_logs.items()):
        if _CRASH in tail(rank_log, _CRASH_LINES):
            return rank
    # Sockets are read in rank order, so a rank below the one that we noticed was still alive then, or had answered.
    return max(blamed, noticed)


def _blamed_by_launcher(one_line: str, pids: Mapping[int, int], default: int) -> int:
    """The rank that Open MPI or MPICH names as the one that ended the job. `pids` are by rank."""
    if blamed := re.search(_BLAMED_PID, one_line):
        for rank, pid in pids.items():
            if str(pid) in blamed.groups():
                return rank
    return default


def request_stacks(rank: psutil.Process) -> None:
    """Make a rank on this host write its stacks to its log, even if it is stopped."""
    with contextlib.suppress(psutil.Error):
        rank.resume()
        rank.send_signal(STACKS_SIGNAL)


def stacks(ask: Callable[[], Collection[int]], logs: Mapping[int, Path]) -> str:
    """The innermost frames of each rank, and the end of its log.

    `ask` makes ranks write their threads' stacks to their logs, and returns those that it reached.
    """
    ends = {rank: excerpt(log) for rank, log in logs.items()}
    sizes = {rank: log.stat().st_size if log.exists() else 0 for rank, log in logs.items()}
    reached = ask()
    deadline = time.monotonic() + _ANSWER_SECONDS
    dumps = dict.fromkeys(logs, "")
    # A dump is complete once it has the main thread's outermost frame.
    while time.monotonic() < deadline and not all("<module>" in dumps[rank] for rank in reached):
        time.sleep(0.05)
        dumps = {rank: _read_from(log, sizes[rank]) for rank, log in logs.items()}
    sections = []
    for rank in logs:
        frames = _innermost_frames(dumps[rank]) or "it gave none"
        sections.append(f"--- stack of rank {rank} ---\n{frames}\n{ends[rank]}")
    return "\n".join(sections)


def _read_from(log: Path, offset: int) -> str:
    with contextlib.suppress(OSError), log.open("rb") as file:
        file.seek(offset)
        return file.read(_LONGEST_DUMP_BYTES).decode(errors="replace")
    return ""


def _innermost_frames(dump: str) -> str:
    _, *threads = re.split(r"(?m)^(?=Thread 0x|Current thread 0x)", dump)
    shown = []
    for thread in reversed(threads):  # the main thread is dumped last
        heading, *frames = thread.strip().splitlines()
        if not any(frame.endswith(_OWN_THREADS) for frame in frames):
            shown.append("\n".join([heading, *frames[:_FRAMES_SHOWN]]))
    return "\n".join(shown[:_THREADS_SHOWN])


def kills_for_memory() -> int:
    """How many processes the kernel has killed on this host because memory ran out."""
    with contextlib.suppress(OSError):
        if found := re.search(r"(?m)^oom_kill (\d+)", Path("/proc/vmstat").read_text()):
            return int(found[1])
    return 0
