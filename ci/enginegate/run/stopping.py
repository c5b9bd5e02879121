"""The ways in which a run is told to stop. Each ends the workers and leaves a report."""

import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

import pytest

from enginegate.errors import ExitCode
from enginegate.launch.process.signals import handle_stop_signals, interrupted_by, restore_handlers

_OBEY_SECONDS = 7.0
"""A test can swallow the interrupt. After this long we exit regardless, and the watchdog writes the report."""
_TEARDOWN_SECONDS = 30.0
"""How long the fixtures of an interrupted test get to clean up."""
_exit_at_once = os._exit
"""Taken now, because it is refused while a suite's code runs."""


class Stopping:
    """Within its block, turns a stop signal or the run's deadline into a KeyboardInterrupt. Also a pytest plugin."""

    def __init__(self, deadline: float | None, end_workers: Callable[[], None]) -> None:
        self.reason: str | None = None
        """Why the run was stopped, if it was."""
        self._deadline = deadline
        self._began = time.monotonic()
        self._end_workers = end_workers
        self._armed = True
        self._timers: list[threading.Timer] = []

    def __enter__(self) -> "Stopping":
        self._previous_handlers = handle_stop_signals(self._stop)
        if self._deadline:
            self._after(self._deadline - (time.monotonic() - self._began), self._expire)  # setting up counts too
        return self

    def __exit__(self, *_: Any) -> None:
        self.disarm()
        restore_handlers(self._previous_handlers)

    @pytest.hookimpl(tryfirst=True)
    def pytest_keyboard_interrupt(self) -> None:
        """End the workers once the interrupt has come out of the test.

        The test's fixtures get longer to clean up, but the workers do not wait for them.
        """
        self.disarm()
        self._after(_TEARDOWN_SECONDS, _exit_at_once, ExitCode.NO_VERDICT)
        self._end_workers()

    def disarm(self) -> None:
        """Stop reacting to signals and the deadline, which should not cut the writing of the report short."""
        self._armed = False
        for timer in self._timers:
            timer.cancel()

    def _expire(self) -> None:
        self.reason = self.reason or f"the run reached its deadline of {self._deadline:g} s"
        os.kill(os.getpid(), signal.SIGTERM)

    def _stop(self, number: int, _: object) -> None:
        if self._armed:
            self._armed = False
            self.reason = self.reason or interrupted_by(number)
            self._after(_OBEY_SECONDS, _exit_at_once, ExitCode.NO_VERDICT)
            raise KeyboardInterrupt

    def _after(self, seconds: float, function: Any, *arguments: Any) -> None:
        timer = threading.Timer(seconds, function, arguments)
        timer.daemon = True
        self._timers.append(timer)
        timer.start()
