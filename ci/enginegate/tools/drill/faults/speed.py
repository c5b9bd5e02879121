"""Engines that answer rightly but late. The time is spent in the engine's own thread."""

import time
from collections.abc import Callable
from typing import Any

from enginegate.tools.drill.wrapper import Patches


def five_percent_slower(patches: Patches) -> None:
    _stretch(patches, 0.05)


def ten_times_slower(patches: Patches) -> None:
    _stretch(patches, 9)


def _stretch(patches: Patches, share: float) -> None:
    """Make each batch take longer by this share of its own time."""

    @patches.around(patches.engine, "_generate")
    def _(generate: Callable[..., Any], *arguments: Any) -> Any:
        started = time.perf_counter()
        done = generate(*arguments)
        until = started + (time.perf_counter() - started) * (1 + share)
        while time.perf_counter() < until:  # a sleep would overshoot so short a wait
            pass
        return done
