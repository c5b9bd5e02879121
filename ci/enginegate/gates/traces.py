"""How far an engine and a control are from the reference, position by position."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from enginegate.contract import Floats

FLOOR = 1e-4
"""Added to every distance, in nats. Two float32 softmaxes over a large vocabulary differ by about 1e-5."""

Mask = NDArray[np.bool_]


def distance(logprobs: Floats, reference: Floats) -> Floats:
    """At each position, the root mean square of the error in the reported log-probabilities."""
    result: Floats = np.sqrt(np.mean(np.square(logprobs - reference), axis=1))
    return result


@dataclass(frozen=True, kw_only=True)
class Trace:
    """One sequence's distances from the reference, position by position."""

    name: str
    probe: str
    unit: Hashable
    """Sequences that start alike share their errors, so they count as one."""
    batch: int = 1
    adapter: str | None = None
    reused: bool = False
    beams: bool = False
    positions: NDArray[np.int64]
    """How many tokens came before the one predicted."""
    decoding: Mask
    """False for the prompt's positions and the first generated token, which the prefill computes."""
    engine: Floats
    control: Floats
