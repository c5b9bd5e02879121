"""Checks that the factors which AWQ or SmoothQuant moved between a block's matrices cancel.

Each such matrix is set against its source with free factors, which would also absorb a wrong scale.
"""

import math
from collections.abc import Iterator, Mapping

from enginegate.contract import LayerAudit

_PATHS = (
    (("q_proj",), ("k_proj",)),
    (("q_proj",), ("v_proj", "o_proj")),
    (("gate_proj",), ("up_proj", "down_proj")),
)
"""Pairs of paths that start at one norm. Each must undo that norm's factors, so their own products are equal."""
_LEAST_MISMATCH = 1.15
"""AWQ also clips, which shrinks a matrix by a few per cent."""


def uncancelled(factors: Mapping[str, float]) -> Iterator[LayerAudit]:
    """Takes the typical factor of each matrix, by its name, and gives an audit for each path that is out of step."""
    for block in dict.fromkeys(name.rpartition(".")[0] for name in factors):
        for first, second in _PATHS:
            if not all(f"{block}.{matrix}" in factors for matrix in (*first, *second)):
                continue
            expected = math.prod(factors[f"{block}.{matrix}"] for matrix in first)
            found = math.prod(factors[f"{block}.{matrix}"] for matrix in second)
            if expected > 0 and not 1 / _LEAST_MISMATCH < found / expected < _LEAST_MISMATCH:
                name = f"{block}.{' with '.join(second)}, set against {first[0]},"
                yield LayerAudit(name=name, scales_valid=True, error=0.0, nearest_error=0.0, gain=found / expected)
