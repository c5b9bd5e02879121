"""Tells a slow job from a hung one.

CPU time says nothing, because a rank that waits in a collective spins. These count: Python code that has moved on, a
log that has grown, traffic to or from a disk, and memory taken or given back.
"""

import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import psutil

SAMPLE_SECONDS = 0.5
_MEMORY_STEP = 2**24
"""In bytes. Only a larger change in memory counts as progress."""


def report_movement(tell: Callable[[], None]) -> None:
    """In a rank's own thread: call `tell` whenever the main thread is found somewhere new."""
    last = None
    while True:
        time.sleep(SAMPLE_SECONDS)
        place = _place(threading.main_thread().ident or 0)
        if place != last:
            tell()
        last = place


def _place(thread: int) -> list[tuple[object, int]]:
    """The code and the line of each frame on a thread's stack."""
    innermost = sys._current_frames().get(thread)
    return [(frame.f_code, line) for frame, line in traceback.walk_stack(innermost)]


class Usage(NamedTuple):
    """What some processes have done and hold, summed over them."""

    traffic: int = 0
    """Bytes read from a disk or written to one."""
    memory: int = 0
    """Resident bytes."""
    spawned: int = 0
    """Workers that mpi4py has started beside the launcher's."""


def usage_of(processes: Iterable[psutil.Process]) -> Usage:
    traffic = 0
    memory = 0
    spawned = 0
    for process in processes:
        with contextlib.suppress(psutil.Error, AttributeError, ValueError):  # some kernels keep no such counts
            memory += process.memory_info().rss
            if "mpi4py.futures.server" in process.cmdline():
                spawned += 1
            counters = process.io_counters()
            traffic += counters.read_bytes + counters.write_bytes
    return Usage(traffic, memory, spawned)


class Progress:
    """Tells the controller how long the ranks have shown no sign of progress during one call."""

    def __init__(self, usage: Callable[[], Usage], logs: Iterable[Path]) -> None:
        self._usage = usage
        self._logs = list(logs)
        self._last_progress = time.monotonic()
        self._last_sample = self._last_progress
        self._baseline: Usage | None = None
        """What later samples are compared with. Most calls end before the first is due, and so cost no sample."""

    def moved(self) -> None:
        """Note a sign of progress that a rank has sent."""
        self._last_progress = time.monotonic()

    def silence(self) -> float:
        """Seconds since the last sign of progress."""
        now = time.monotonic()
        if now - max(self._last_progress, self._last_sample) > SAMPLE_SECONDS:
            self._last_sample = now
            sample = self._sample()
            if self._baseline is None:
                self._baseline = sample
            elif sample.traffic != self._baseline.traffic or abs(sample.memory - self._baseline.memory) > _MEMORY_STEP:
                self._baseline = sample
                self._last_progress = now
        return now - self._last_progress

    def _sample(self) -> Usage:
        """The usage, with the sizes of the logs added to its traffic."""
        usage = self._usage()
        traffic = usage.traffic
        for log in self._logs:
            with contextlib.suppress(OSError):
                traffic += log.stat().st_size
        return usage._replace(traffic=traffic)
