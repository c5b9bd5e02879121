"""Says what the wrong positions of a failed run have in common. It explains a verdict and never changes one."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from enginegate.gates.traces import FLOOR, Trace

_WRONG = 2.5
_STRETCH = 5


@dataclass(frozen=True)
class _Part:
    trace: Trace
    decoding: bool
    first: int
    onset: int | None
    """The first wrong position."""


def name_trigger(traces: Sequence[Trace]) -> str | None:
    parts = [part for trace in traces for decoding in (False, True) if (part := _part(trace, decoding))]
    wrong = [part for part in parts if part.onset is not None]
    right = [part for part in parts if part.onset is None]
    if not wrong:
        return None
    conditions = []
    if all(part.decoding for part in wrong) and any(not part.decoding for part in right):
        conditions.append("decode")
        right = [part for part in right if part.decoding]
    onset = min(part.onset or 0 for part in wrong)
    late = any(part.onset and part.onset - part.first >= _STRETCH for part in wrong)
    if late and onset > min(part.first for part in wrong + right) + 2 * _STRETCH:
        conditions.append(f"from position {onset}")
        right = [part for part in right if part.trace.positions[-1] >= onset + _STRETCH]
    smallest = min(part.trace.batch for part in wrong)
    if smaller := [part.trace.batch for part in right if part.trace.batch < smallest]:
        conditions.append(f"batch above {max(smaller)}")
    if all(part.trace.reused for part in wrong):
        conditions.append("reused prefix")
    if all(part.trace.beams for part in wrong):
        conditions.append("beam search")
    if all(part.trace.adapter for part in wrong):
        conditions.append("with " + " or ".join(sorted({str(part.trace.adapter) for part in wrong})))
    if conditions:
        return ", ".join(conditions)
    names = list(dict.fromkeys(part.trace.name for part in wrong))
    return f"only {', '.join(names)}" if len(names) <= 2 < len(traces) else "none; it shows throughout"


def _part(trace: Trace, decoding: bool) -> _Part | None:
    mask = trace.decoding == decoding
    if mask.sum() < 3:
        return None
    positions, excess = (
        trace.positions[mask],
        np.log((trace.engine[mask] + FLOOR) / (trace.control[mask] + FLOOR) / _WRONG),
    )
    # The onset is where the rest of the part is most clearly wrong, which one noisy token cannot fake.
    evidence = np.cumsum(np.minimum(excess, 1.0)[::-1])[::-1]
    start = int(evidence.argmax())
    found = evidence[start] > 1.5
    return _Part(trace, decoding, int(positions[0]), int(positions[start]) if found else None)
