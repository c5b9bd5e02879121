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


class Progress:
    """The controller's view of one call."""

    def __init__(self, processes: Callable[[], list[psutil.Process]], logs: Iterable[Path]) -> None:
        self._processes, self._logs = processes, list(logs)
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
        traffic, memory = 0, 0
        for log in self._logs:
            with contextlib.suppress(OSError):
                traffic += log.stat().st_size
        for process in self._processes():
            with contextlib.suppress(psutil.Error, AttributeError, ValueError):  # some kernels keep no such counts
                memory += process.memory_info().rss
                counters = process.io_counters()
                traffic += counters.read_bytes + counters.write_bytes
        return traffic, memory
