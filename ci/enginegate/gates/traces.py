"""How far an engine and a control are from the reference at each position, and what the wrong positions share."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from enginegate.contract import Floats

FLOOR = 1e-4
"""Added to every distance, in nats. Two float32 softmaxes over a large vocabulary differ by about 1e-5."""

# These only shape the trigger that a failure names. No verdict depends on them.
_WRONG_RATIO = 2.5
"""A token looks wrong when it is this many times further from the reference than the control's."""
_MOST_FROM_ONE_TOKEN = 1.0
_ENOUGH_EVIDENCE = 1.5
"""The summed log excess at which a phase is wrong. It is more than one token can give."""
_FEWEST_POSITIONS = 3
"""A shorter phase counts as neither right nor wrong."""
_RIGHT_STRETCH = 5
"""So many right positions before the first wrong one show that the position matters."""
_EARLY_ONSET = 4 * _RIGHT_STRETCH
"""A position up to this one is never named as the trigger."""
_MOST_NAMED = 2
"""Where no condition is found, the wrong sequences are named if there are no more than this."""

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


@dataclass(frozen=True)
class _Phase:
    """One sequence's prefill or its decode, which is right or wrong as a whole."""

    trace: Trace
    decoding: bool
    first: int
    """The position at which it starts."""
    onset: int | None
    """The first wrong position. None if the phase is right."""


def name_trigger(traces: Sequence[Trace], earlier: Sequence[Trace] = ()) -> str | None:
    """Say what the wrong positions share and the right ones lack, such as "decode, batch above 7".

    A condition is named if all that is wrong meets it, and something that is right does not.
    """
    wrong = [phase for phase in _phases(traces) if phase.onset is not None]
    right = [phase for phase in _phases([*traces, *earlier]) if phase.onset is None]
    if not wrong:
        return None
    if conditions := _conditions(wrong, right):
        batch_last = sorted(conditions, key=lambda name: name.startswith("batch"))
        return ", ".join(batch_last)
    names = list(dict.fromkeys(phase.trace.name for phase in wrong))
    if len(names) <= _MOST_NAMED and len(traces) > _MOST_NAMED:
        return f"only {', '.join(names)}"
    return "none found; it goes wrong under no particular condition"


def _conditions(wrong: Sequence[_Phase], right: Sequence[_Phase]) -> list[str]:
    """Try each condition in turn. One that is named leaves for the next only the right phases that meet it too."""
    onset = min(phase.onset or 0 for phase in wrong)
    batch = min(phase.trace.batch for phase in wrong)
    adapters = sorted({phase.trace.adapter for phase in wrong if phase.trace.adapter})
    conditions = []

    def consider(name: str, holds: Callable[[_Phase], bool], shown: bool = False, explains: bool = False) -> None:
        """With `shown`, no right phase need lack it. With `explains`, no more right phases than wrong may meet it."""
        nonlocal right
        if not all(holds(phase) for phase in wrong):
            return
        meeting = [phase for phase in right if holds(phase)]
        if len(meeting) == len(right) and not shown:
            return
        if explains and len(meeting) > len(wrong):
            return
        conditions.append(name)
        right = meeting

    def consider_batch() -> None:
        if smaller := [phase.trace.batch for phase in right if phase.trace.batch < batch]:
            consider(f"batch above {max(smaller)}", lambda phase: phase.trace.batch >= batch, explains=True)

    def reaches_onset(phase: _Phase) -> bool:
        return bool(phase.trace.positions[-1] >= onset)

    consider("beam search", lambda phase: phase.trace.beams)
    consider("reused prefix", lambda phase: phase.trace.reused)
    consider(f"with {' or '.join(adapters)}", lambda phase: phase.trace.adapter in adapters)
    consider("decode", lambda phase: phase.decoding)
    # The batch may explain all by itself, or only what is left once the position is known.
    consider_batch()
    if onset > _EARLY_ONSET:
        starts_right = any((phase.onset or 0) - phase.first >= _RIGHT_STRETCH for phase in wrong)
        consider(f"from position {onset}", reaches_onset, shown=starts_right, explains=True)
    consider_batch()
    return conditions


def _phases(traces: Sequence[Trace]) -> Iterator[_Phase]:
    for trace in traces:
        for decoding in (False, True):
            mask = trace.decoding == decoding
            if mask.sum() >= _FEWEST_POSITIONS:
                yield _Phase(trace, decoding, int(trace.positions[mask][0]), _onset(trace, mask))


def _onset(trace: Trace, mask: Mask) -> int | None:
    """The position from which the rest of a phase is most clearly wrong, which one noisy token cannot fake."""
    ratios = (trace.engine[mask] + FLOOR) / (trace.control[mask] + FLOOR)
    excess = np.minimum(np.log(ratios / _WRONG_RATIO), _MOST_FROM_ONE_TOKEN)
    sums_to_the_end = np.cumsum(excess[::-1])[::-1]
    start = int(sums_to_the_end.argmax())
    if sums_to_the_end[start] > _ENOUGH_EVIDENCE:
        return int(trace.positions[mask][start])
    return None
