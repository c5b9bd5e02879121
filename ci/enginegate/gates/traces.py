"""How far an engine and a control are from the reference at each position, and what the wrong positions share."""

from collections.abc import Callable, Hashable, Sequence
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


_WRONG = 2.5
_STRETCH = 5


@dataclass(frozen=True)
class _Part:
    trace: Trace
    decoding: bool
    first: int
    onset: int | None
    """The first wrong position."""


def name_trigger(traces: Sequence[Trace], earlier: Sequence[Trace] = ()) -> str | None:
    """A condition is named if all that is wrong meets it, and something that is right does not."""
    wrong = [part for part in _parts(traces) if part.onset is not None]
    right = [part for part in _parts([*traces, *earlier]) if part.onset is None]
    if not wrong:
        return None
    onset, batch = min(part.onset or 0 for part in wrong), min(part.trace.batch for part in wrong)
    adapters = sorted({part.trace.adapter for part in wrong if part.trace.adapter})
    conditions = []

    def consider(name: str, holds: Callable[[_Part], bool], shown: bool = False, explains: bool = False) -> None:
        """With `explains`, the condition must also leave fewer right parts than wrong ones."""
        nonlocal right
        meeting = list(filter(holds, right))
        if (
            all(map(holds, wrong))
            and (shown or len(meeting) < len(right))
            and (not explains or len(meeting) <= len(wrong))
        ):
            conditions.append(name)
            right = meeting

    consider("beam search", lambda part: part.trace.beams)
    consider("reused prefix", lambda part: part.trace.reused)
    consider(f"with {' or '.join(adapters)}", lambda part: part.trace.adapter in adapters)
    consider("decode", lambda part: part.decoding)

    def consider_batch() -> None:
        if smaller := [part.trace.batch for part in right if part.trace.batch < batch]:
            consider(f"batch above {max(smaller)}", lambda part: part.trace.batch >= batch, explains=True)

    # The batch may explain all by itself, or only what is left once the position is known.
    consider_batch()
    if onset > 4 * _STRETCH:
        starts_right = any((part.onset or 0) - part.first >= _STRETCH for part in wrong)
        consider(f"from position {onset}", lambda part: part.trace.positions[-1] >= onset, starts_right, explains=True)
    consider_batch()
    if conditions:
        return ", ".join(sorted(conditions, key=lambda name: name.startswith("batch")))
    names = list(dict.fromkeys(part.trace.name for part in wrong))
    return (
        f"only {', '.join(names)}"
        if len(names) <= 2 < len(traces)
        else f"none narrower than the {traces[0].probe} probe"
    )


def _parts(traces: Sequence[Trace]) -> list[_Part]:
    return [part for trace in traces for decoding in (False, True) if (part := _part(trace, decoding))]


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
