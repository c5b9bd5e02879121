"""Where a check's time went."""

import contextlib
import time
from collections.abc import Iterator
from typing import Literal

Phase = Literal["start-up", "store", "build", "load", "generate", "reference", "control"]
"""`store` is finding, hashing and waiting for artifacts. `reference` and `control` include loading their models."""


class Stopwatch:
    def __init__(self) -> None:
        self._seconds: dict[Phase, float] = {}
        self._open: list[Phase] = []
        self._since = time.monotonic()

    @contextlib.contextmanager
    def __call__(self, stage: Phase) -> Iterator[None]:
        """A stage within another stops the outer one's clock."""
        self._charge()
        self._open.append(stage)
        try:
            yield
        finally:
            self._charge()
            self._open.pop()

    def lap(self) -> dict[Phase, float]:
        """The seconds of each stage since the last lap."""
        seconds, self._seconds = self._seconds, {}
        return {stage: round(spent, 3) for stage, spent in seconds.items()}

    def _charge(self) -> None:
        before, self._since = self._since, time.monotonic()
        if self._open:
            self._seconds[self._open[-1]] = self._seconds.get(self._open[-1], 0) + self._since - before
