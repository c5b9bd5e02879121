"""From rounds of timings to a verdict with an interval. All sums are of logarithms, where a slowdown is a shift."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

SpeedOutcome = Literal["faster", "same", "slower", "cannot tell"]

ERROR_RATE = 0.01
"""The most often that an unchanged engine is called slower, over all metrics and looks, and that one which is slower
by the whole tolerance passes."""
LOOKS = (8, 12, 18, 26, 40, 60, 100, 200)
"""The numbers of rounds at which the gate may stop. They are even, so each side has gone first equally often."""
TRIM = 0.2
PRIOR_SPREAD, PRIOR_RUNS = 0.01, 2
"""Runs are taken to differ by this much, with the weight of so many runs, until a baseline's own runs say more."""


@dataclass(frozen=True)
class Estimate:
    mean: float
    error: float = 0.0
    freedom: int = 1


@dataclass(frozen=True)
class SpeedChange:
    """Above 0 is worse."""

    mean: float
    low: float
    high: float
    final: bool = False
    """More rounds would hardly narrow the interval."""
    blur: float = 0.0
    """The part of the interval above the mean that comes from a stored baseline, and that no rounds remove."""

    def too_blurred(self, tolerance: float) -> bool:
        """Only an apparent gain could then pass, and a shared host's fast spell looks just like one."""
        return self.blur >= math.log1p(tolerance)

    def word(self, tolerance: float) -> SpeedOutcome:
        limit = math.log1p(tolerance)
        if self.low > 0 and self.mean > limit / 2:
            return "slower"
        if not self.high < limit or self.too_blurred(tolerance):
            return "cannot tell"
        return "faster" if self.high < 0 and self.mean < -limit / 2 else "same"


def overall(words: Iterable[SpeedOutcome]) -> SpeedOutcome:
    found = set(words)
    order: tuple[SpeedOutcome, ...] = ("slower", "cannot tell", "faster", "same")
    return next((word for word in order if word in found), "cannot tell")


def estimate(values: Sequence[float]) -> Estimate:
    """The trimmed mean with Yuen's standard error, which a few stalls do not move. It takes two values or more."""
    ordered, cut = np.sort(values), int(TRIM * len(values))
    kept = ordered[cut : len(ordered) - cut]
    squares = np.var(np.clip(ordered, kept[0], kept[-1])) * len(ordered)
    return Estimate(float(kept.mean()), math.sqrt(squares / (len(kept) * (len(kept) - 1))), len(kept) - 1)


def paired(differences: Sequence[float], metrics: int, bias: float) -> SpeedChange:
    """`bias` is how much two equal engines may differ for their whole lives, which no number of rounds would show."""
    found = estimate(differences)
    below, above = (found.error * t_quantile(tail / len(LOOKS), found.freedom) for tail in _tails(metrics))
    return SpeedChange(found.mean, found.mean - below - bias, found.mean + above + bias, final=4 * above < bias)


def against_runs(found: Estimate, runs: Sequence[float], metrics: int) -> SpeedChange:
    """One run against earlier ones, whose scatter says how far a new run of the same engine may fall."""
    squares = float(np.var(runs)) * len(runs)
    # The assumed spread counts for less as the runs prove to differ by more.
    weight = PRIOR_RUNS / max(1, squares / max(1, len(runs) - 1) / PRIOR_SPREAD**2)
    variance = (weight * PRIOR_SPREAD**2 + squares) / (weight + len(runs) - 1)
    freedom = round(weight + len(runs) - 1, 1)
    spread, mean = math.sqrt(variance * (1 + 1 / len(runs))), found.mean - float(np.mean(runs))
    # Only the rounds' part differs from one look to the next.
    within = [found.error * t_quantile(tail / len(LOOKS), found.freedom) for tail in _tails(metrics)]
    between = [spread * t_quantile(tail, freedom) for tail in _tails(metrics)]
    below, above = map(math.hypot, within, between)
    return SpeedChange(mean, mean - below, mean + above, final=3 * within[1] < between[1], blur=between[1])


def _tails(metrics: int) -> tuple[float, float]:
    """Any one metric can fail a check, so they share that error. A pass needs them all, so each has the whole."""
    return ERROR_RATE / metrics, ERROR_RATE


@functools.cache
def t_quantile(tail: float, freedom: float) -> float:
    """What Student's t exceeds with this probability. The controller has no scipy."""
    # With t = sqrt(freedom) / tan(angle), the density is a power of the angle's sine.
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.sin((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) / math.tan(np.interp(2 * tail * mass[-1], np.append(0, mass), edges))
