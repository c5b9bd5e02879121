"""A small set of rows that still holds every pair of values that any row holds."""

import itertools
from collections.abc import Hashable, Sequence


def cover_pairs(rows: Sequence[Sequence[Hashable]]) -> list[int]:
    """Indices of the chosen rows, in order. Greedy, and the same for the same input."""
    import numpy as np  # only the pr tier pays for this import

    if not rows:
        return []
    codes = []
    for column in zip(*rows, strict=True):
        seen: dict[Hashable, int] = {}
        codes.append(np.array([seen.setdefault(value, len(seen)) for value in column]))
    varying = [column for column in codes if column.any()]
    if len(varying) < 3:
        return list(range(len(rows)))

    # pairs[r] numbers the pairs that row r holds; no two column pairs share a number.
    blocks, count = [], 0
    for left, right in itertools.combinations(varying, 2):
        blocks.append(count + left * (right.max() + 1) + right)
        count = blocks[-1].max() + 1
    pairs = np.stack(blocks, axis=1)
    # Pairs that few rows hold go first, or each would cost a row of its own at the end.
    holders = np.bincount(pairs.ravel())
    worth = np.where(holders > 0, 2**20 + 2**20 * holders[holders > 0].min() // np.maximum(holders, 1), 0)
    # A pair is taken off the gain of its rows once, so the work grows with the rows and not with their square.
    rows_holding = np.split(np.argsort(pairs.ravel()) // pairs.shape[1], np.cumsum(holders))
    gain, chosen = worth[pairs].sum(axis=1), []
    while gain[best := int(gain.argmax())]:
        chosen.append(best)
        for pair in pairs[best]:
            if worth[pair]:
                gain[rows_holding[pair]] -= worth[pair]
                worth[pair] = 0

    covered = np.bincount(pairs[chosen].ravel())
    for index in list(chosen):
        if (covered[pairs[index]] > 1).all():
            covered[pairs[index]] -= 1
            chosen.remove(index)
    return sorted(chosen)
