"""What a worker's logs and the kernel say about a failure."""

import contextlib
import re
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from enginegate.launch.process.tree import tail

_FRAMES = 12
_ANSWER_SECONDS = 2.0


def excerpt(log: Path) -> str:
    return f"--- end of {log} ---\n{tail(log)}"


def blamed_by_launcher(log: Path, pids: Mapping[int, int], default: int) -> int:
    """The rank that Open MPI or MPICH names as the one that ended the job."""
    named = re.search(r"process rank \d+ with PID (\d+)|PID (\d+) RUNNING AT", " ".join(tail(log, 60).split()))
    return next((rank for rank, pid in pids.items() if named and str(pid) in named.groups()), default)


def stacks(ask: Callable[[], Collection[int]], logs: Mapping[int, Path]) -> str:
    """`ask` makes ranks write their threads' stacks to their logs. Returns each log's end, and the innermost frames."""
    ends = {rank: excerpt(log) for rank, log in logs.items()}
    sizes = {rank: log.stat().st_size if log.exists() else 0 for rank, log in logs.items()}
    ranks = ask()
    deadline, dumps = time.monotonic() + _ANSWER_SECONDS, dict.fromkeys(logs, "")
    while time.monotonic() < deadline and not all("<module>" in dumps[rank] for rank in ranks):
        time.sleep(0.05)
        dumps = {rank: _after(log, sizes[rank]) for rank, log in logs.items()}
    return "\n".join(
        f"--- stack of rank {rank} ---\n{_innermost(dumps[rank]) or 'it gave none'}\n{ends[rank]}" for rank in logs
    )


def _after(log: Path, offset: int) -> str:
    with contextlib.suppress(OSError), log.open("rb") as file:
        file.seek(offset)
        return file.read(2**20).decode(errors="replace")
    return ""


def _innermost(dump: str) -> str:
    threads = [part.strip().splitlines() for part in re.split(r"(?m)^(?=Thread 0x|Current thread 0x)", dump)[1:]]
    own = ("in report_movement", "in _exit_with")
    # The main thread is dumped last.
    kept = [lines for lines in reversed(threads) if not any(line.endswith(own) for line in lines)]
    return "\n".join(line for lines in kept[:4] for line in lines[: _FRAMES + 1])


def kills_for_memory() -> int:
    """How many processes the kernel has killed on this host because memory ran out."""
    with contextlib.suppress(OSError):
        if found := re.search(r"(?m)^oom_kill (\d+)", Path("/proc/vmstat").read_text()):
            return int(found[1])
    return 0
