"""Words the gates' figures for a reader who has not met the gates. A finding's `figures` keep the exact values."""

import math

import numpy as np

_DIGITS = 2
_LARGEST_FACTOR = 1_000_000


def number(value: float) -> str:
    """Two significant digits, and never an exponent: 0.00042, 2.6 or 1,200."""
    digits = np.format_float_positional(value, precision=_DIGITS, fractional=False, unique=False, trim="-")
    if "." in digits or not math.isfinite(value):
        return digits
    return f"{int(digits):,}"


def error(nats: float) -> str:
    """An error in a log-probability, as what it does to the probability: "0.04%", "63%" or "a factor of 24"."""
    if nats < math.log(2):
        return f"{number(100 * math.expm1(nats))}%"
    if nats < math.log(_LARGEST_FACTOR):
        return f"a factor of {number(math.exp(nats))}"
    return f"a factor of over {_LARGEST_FACTOR:,}"


def ratio(value: float) -> str:
    """A ratio to set beside its limit, so it keeps a digit more while it is small."""
    if value < 10**_DIGITS:
        return f"{value:.3g}" if value >= 1 else f"{value:.2f}"
    return number(value)
