"""The ways in which a run is told to stop. Each ends the workers and leaves a report."""

import os
import signal
import threading
from collections.abc import Callable
from typing import Any

import pytest

from enginegate.errors import ExitCode

_OBEY_SECONDS = 7.0
"""A test can swallow the interrupt. After this long we exit regardless, and the undertaker writes the report."""
_TEARDOWN_SECONDS = 30.0


class Stopping:
    def __init__(self, deadline: float | None, end_workers: Callable[[], None]) -> None:
        self._end_workers = end_workers
        self.reason: str | None = None
        self._deadline, self._armed = deadline, True
        self._timers: list[threading.Timer] = []

    def __enter__(self) -> "Stopping":
        # What nohup or a shell has set to be ignored stays so.
        numbers = [n for n in (signal.SIGINT, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN]
        self._previous = {number: signal.signal(number, self._stop) for number in (*numbers, signal.SIGTERM)}
        if self._deadline:
            self._after(self._deadline, self._expire)
        return self

    def __exit__(self, *_: Any) -> None:
        self.disarm()
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @pytest.hookimpl(tryfirst=True)
    def pytest_keyboard_interrupt(self) -> None:
        """The test has let go. Its fixtures get longer to clean up, but the workers do not wait for them."""
        self.disarm()
        self._after(_TEARDOWN_SECONDS, os._exit, ExitCode.NO_VERDICT)
        self._end_workers()

    def disarm(self) -> None:
        """From here on the report is being written, which a signal should not cut short."""
        self._armed = False
        for timer in self._timers:
            timer.cancel()

    def _expire(self) -> None:
        self.reason = self.reason or f"the run reached its deadline of {self._deadline:g} s"
        os.kill(os.getpid(), signal.SIGTERM)

    def _stop(self, number: int, _: object) -> None:
        if self._armed:
            self._armed, self.reason = False, self.reason or f"the run was interrupted by {signal.Signals(number).name}"
            self._after(_OBEY_SECONDS, os._exit, ExitCode.NO_VERDICT)
            raise KeyboardInterrupt

    def _after(self, seconds: float, function: Any, *arguments: Any) -> None:
        self._timers.append(threading.Timer(seconds, function, arguments))
        self._timers[-1].daemon = True
        self._timers[-1].start()
