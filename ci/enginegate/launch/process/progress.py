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
    return [(frame.f_code, line) for frame, line in traceback.walk_stack(sys._current_frames().get(thread))]


class Usage(NamedTuple):
    traffic: int = 0
    memory: int = 0
    spawned: int = 0
    """Workers that mpi4py has started beside the launcher's."""


def usage_of(processes: Iterable[psutil.Process]) -> Usage:
    traffic, memory, spawned = 0, 0, 0
    for process in processes:
        with contextlib.suppress(psutil.Error, AttributeError, ValueError):  # some kernels keep no such counts
            memory += process.memory_info().rss
            spawned += "mpi4py.futures.server" in process.cmdline()
            counters = process.io_counters()
            traffic += counters.read_bytes + counters.write_bytes
    return Usage(traffic, memory, spawned)


class Progress:
    """The controller's view of one call."""

    def __init__(self, usage: Callable[[], Usage], logs: Iterable[Path]) -> None:
        self._usage, self._logs = usage, list(logs)
        self._seen = self._sampled = time.monotonic()
        self._traffic, self._memory = 0, 0

    def moved(self) -> None:
        self._seen = time.monotonic()

    def silence(self) -> float:
        """Seconds since the last sign of progress."""
        now = time.monotonic()
        if now - max(self._seen, self._sampled) > SAMPLE_SECONDS:
            self._sampled = now
            traffic, memory = self._sample()
            if traffic != self._traffic or abs(memory - self._memory) > _MEMORY_STEP:
                self._traffic, self._memory, self._seen = traffic, memory, now
        return now - self._seen

    def _sample(self) -> tuple[int, int]:
        traffic, memory, _ = self._usage()
        for log in self._logs:
            with contextlib.suppress(OSError):
                traffic += log.stat().st_size
        return traffic, memory
