"""Where a check's time went."""

import contextlib
import time
from collections.abc import Iterator
from typing import Literal

Phase = Literal["start-up", "store", "build", "load", "generate", "reference", "control"]
"""`store` is finding, hashing and waiting for artifacts. `reference` and `control` include loading their models."""


class Stopwatch:
    """Charges time to phases, as in `with stopwatch("load"):`."""

    def __init__(self) -> None:
        self._seconds: dict[Phase, float] = {}
        self._open: list[Phase] = []
        self._since = time.monotonic()

    @contextlib.contextmanager
    def __call__(self, phase: Phase) -> Iterator[None]:
        """A phase within another stops the outer one's clock."""
        self._charge()
        self._open.append(phase)
        try:
            yield
        finally:
            self._charge()
            self._open.pop()

    def seconds(self, phase: Phase) -> float:
        """What a phase has taken since the last lap."""
        return self._seconds.get(phase, 0.0)

    def move(self, seconds: float, source: Phase, target: Phase) -> None:
        """Charge to another phase some of what one has taken, where a single call did the work of both."""
        self._seconds[source] = self.seconds(source) - seconds
        self._seconds[target] = self.seconds(target) + seconds

    def lap(self) -> dict[str, float]:
        """The seconds of each phase since the last lap."""
        seconds = self._seconds
        self._seconds = {}
        return {phase: round(spent, 3) for phase, spent in seconds.items()}

    def _charge(self) -> None:
        now = time.monotonic()
        if self._open:
            phase = self._open[-1]
            self._seconds[phase] = self._seconds.get(phase, 0) + now - self._since
        self._since = now
