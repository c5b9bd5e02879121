"""How many requests a server is sent at once, and how long it is left alone when it sheds load."""

import contextlib
import math
import threading
import time
from collections import Counter
from collections.abc import Iterator

from enginegate.errors import ServerBusy

PAUSES = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 8.0, 8.0)
"""Seconds before each further try. Any answer starts the list again, and at its end we give up."""
LONGEST_PAUSE = 60.0
"""The longest Retry-After that is waited for."""


class Pacer:
    """Decides when each request may go. The threads that send to one server share it, so they back off together."""

    def __init__(self, concurrency: int | None = None) -> None:
        self._ceiling = concurrency or math.inf
        self._changed = threading.Condition()
        self._running = 0
        self._paused_until = 0.0
        self._gave_up: str | None = None
        self._retried: Counter[str] = Counter()
        self.limit = self._ceiling
        """The most requests that may be under way now."""
        self.pauses = 0
        """How many times we have paused since the last answer."""

    def begin_batch(self) -> None:
        """Lift the limit. Each batch is first tried whole, so one busy moment does not keep all later probes small."""
        with self._changed:
            self.limit = self._ceiling

    @contextlib.contextmanager
    def turn(self) -> Iterator[float]:
        """Wait until one more request may be sent. Yields the time at which it was let through."""
        with self._changed:
            while not self._gave_up:
                pause = self._paused_until - time.monotonic()
                if pause <= 0 and self._running < self.limit:
                    break
                self._changed.wait(pause if pause > 0 else None)
            if self._gave_up:
                raise ServerBusy(self._gave_up)
            self._running += 1
            sent = time.monotonic()
        try:
            yield sent
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    def answered(self) -> None:
        """Note that a request got its answer, so that the pauses start again from the shortest."""
        with self._changed:
            self.pauses = 0

    def back_off(self, sent: float, why: str, retry_after: float = 0.0) -> None:
        """Lower the limit and pause all senders. Raises when patience has run out.

        Call it during the turn of a request that was turned away, with the time that `turn` yielded.
        """
        with self._changed:
            # The others that are under way are what the server has room for.
            self.limit = max(1, min(self.limit, self._running - 1))
            # Requests that went out together and failed together count as one try.
            is_new_try = sent >= self._paused_until
            if retry_after > LONGEST_PAUSE:
                self._give_up(f"{why}, and asks for a wait of {retry_after:.0f} s")
            if is_new_try and self.pauses == len(PAUSES):
                self._give_up(f"{why}, still after {len(PAUSES)} more tries")
            pause = retry_after
            if is_new_try:
                pause = max(pause, PAUSES[self.pauses])
                self.pauses += 1
            self._paused_until = max(self._paused_until, time.monotonic() + pause)
            self._retried[why] += 1
        print(f"{why}; trying again, with at most {self.limit} at once", flush=True)

    def take_retries(self) -> list[str]:
        """A line for each cause of a retry since the last call."""
        with self._changed:
            retried = self._retried
            self._retried = Counter()
        return [f"{why} ({count} sent again)" for why, count in retried.items()]

    def _give_up(self, why: str) -> None:
        self._gave_up = (
            f"{why}. Nothing is known about the engine. Check a replica that takes no other traffic, or send fewer "
            "requests at once with --concurrency N. Behind a proxy, see whether the server still runs."
        )
        raise ServerBusy(self._gave_up)
