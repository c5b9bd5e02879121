"""Waits for a run's jobs, and cancels them if the run is told to stop."""

import signal
import time
from collections.abc import Callable
from typing import Any

from enginegate.errors import SetupError
from enginegate.slurm.arrays import ENDINGS, Arrays, Task

_LONGEST_PAUSE = 30.0
"""Between two questions to a controller that all users share. Slurm remembers a finished job for 300 s."""
_OUTAGE_SECONDS = 1800.0
_LEAVING_SECONDS = 120.0


class Waiting:
    """Within the block a signal is only noted, so none can come between a submission and the record of its id."""

    def __init__(self, arrays: Arrays, deadline: float | None, say: Callable[[str], None]) -> None:
        self._arrays, self._deadline, self._say = arrays, deadline, say
        self._began, self._signals = time.monotonic(), 0
        self.stopped: str | None = None

    def __enter__(self) -> "Waiting":
        # What nohup or a shell has set to be ignored stays so.
        numbers = [n for n in (signal.SIGINT, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN]
        self._previous = {number: signal.signal(number, self._note) for number in (*numbers, signal.SIGTERM)}
        return self

    def __exit__(self, *_: Any) -> None:
        try:
            if self._arrays.live:
                self._cancel()
        finally:
            for number, handler in self._previous.items():
                signal.signal(number, handler)

    def wait(self) -> None:
        answered = time.monotonic()
        while self._arrays.live and not self.stopped:
            try:
                for task in self._arrays.refresh():
                    self._say(_news(task))
                answered = time.monotonic()
            except SetupError as error:  # jobs outlive a restart of the controller, and so should we
                self._say(f"squeue failed: {error}")
                if time.monotonic() - answered > _OUTAGE_SECONDS:
                    self.stopped = f"Slurm has not answered for {_OUTAGE_SECONDS / 60:g} minutes"
            self._pause()

    def _pause(self) -> None:
        until = time.monotonic() + min(max(1.0, (time.monotonic() - self._began) / 20), _LONGEST_PAUSE)
        while self._arrays.live and not self.stopped and time.monotonic() < until:
            time.sleep(0.1)
            if self._deadline and time.monotonic() - self._began > self._deadline:
                self.stopped = f"the run reached its deadline of {self._deadline:g} s"

    def _cancel(self) -> None:
        """Then waits for the shards to write their reports, unless a further signal comes."""
        jobs, signals, until = " ".join(self._arrays.live), self._signals, time.monotonic() + _LEAVING_SECONDS
        try:
            self._arrays.cancel()
        except SetupError as error:
            self._say(f"could not cancel: {error}\nRun `scancel {jobs}` when Slurm answers again.")
            return
        try:
            while self._arrays.live and self._signals == signals and time.monotonic() < until:
                time.sleep(0.5)
                self._arrays.refresh()
        except SetupError as error:
            self._say(f"squeue failed: {error}")
        self._say(f"cancelled job {jobs}")

    def _note(self, number: int, _: object) -> None:
        self._signals += 1
        self.stopped = self.stopped or f"the run was interrupted by {signal.Signals(number).name}"


def _news(task: Task) -> str:
    # A job fails whenever its exit code is not 0, and only its report knows what that means.
    state = "ended" if task.state == "FAILED" else ENDINGS.get(task.state, f"is {task.state.lower()}")
    return f"shard {task.shard} (job {task.job}) {state}" + f" ({task.reason})" * bool(
        task.reason and task.state == "PENDING"
    )
