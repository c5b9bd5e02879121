"""What a mixture of experts needs beyond other models, where rounding can change a token's route.

A token that is routed otherwise colours all that follow it, so healthy sequences differ widely. `measured_spread` says
how widely, from the control alone. Wide differences take more sequences to see through, and `is_open` says whether
another round of them could change the verdict.
"""

import math
from collections.abc import Sequence

import numpy as np

from enginegate.contract import Floats
from enginegate.gates import choices, fidelity
from enginegate.gates.greedy import GreedyTest
from enginegate.gates.traces import FLOOR, Trace
from enginegate.gates.verdict import Finding, Z
from enginegate.plan.settings import Settings
from enginegate.plan.shape import Shape

ROUNDS = 4
"""The most times that a probe is sent, each time with new text."""
WIDEST_SPREAD = 0.45
"""The most that a measurement may allow. In a shallow mixture the control scatters far more than this, because its
second pass changes routes on purpose. That only lowers a ratio, so allowing for it would blind the gate for nothing."""
_WITHIN_REACH = 2.0
"""Further rounds could well move a mean by this many standard errors."""


def routes_may_flip(shape: Shape, settings: Settings, weights_only: bool) -> bool:
    """Whether the model has experts, and the engine rounds enough to choose others than the reference does."""
    rounds = settings.dtype != "float32" or (settings.rounds_activations and not weights_only)
    return bool(shape.experts) and rounds


def measured_spread(distances: Sequence[Floats], least: float) -> float:
    """How far a healthy sequence's log ratio strays, from the control's distances on each of some sequences."""
    means = np.array([np.log(sequence + FLOOR).mean() for sequence in distances])
    if not np.isfinite(means).all():
        return least  # a control that overflows only on this text must not lift the limits
    squares = np.square(means - means.mean())
    # A few sequences may hold most of the variance, so its own error is measured too.
    variance = means.var(ddof=1) + squares.std(ddof=1) / math.sqrt(len(means))
    # The engine strays as the control does, and independently of it.
    spread = math.sqrt(2 * variance)
    return min(max(least, spread), WIDEST_SPREAD)


def is_open(
    traces: Sequence[Trace],
    chosen: Sequence[choices.Chosen],
    others: Sequence[Finding],
    spread: float,
    blind: float,
    blind_with_direction: float,
    rounds: int,
) -> bool:
    """Whether the rounds that are left after `rounds` could well change a run's verdict.

    `traces` are the fidelity gate's, `chosen` the choices gate's, and `others` the findings of the adapter gate.
    """
    findings = list(others)
    if traces:
        findings.append(fidelity.judge_fidelity(traces, blind, spread))
    if chosen:
        findings.append(choices.judge_choices(chosen, blind, spread, alone=not traces))
    if any(finding.outcome == "failed" or finding.summary == fidelity.OVERFLOW for finding in findings):
        return False
    if any(finding.outcome == "inconclusive" for finding in others):
        return True
    if traces and _fidelity_is_open(traces, spread, (blind, blind_with_direction), rounds / ROUNDS):
        return True
    return bool(chosen) and _choices_are_open(chosen, findings[-1], spread, blind)


def _fidelity_is_open(traces: Sequence[Trace], spread: float, blind_limits: Sequence[float], share: float) -> bool:
    """`share` is how much of all the rounds has been sent."""
    whole = fidelity.overall(traces, spread)
    final_limit, reach = _outlook(whole, share)
    sensitivity = whole.limit * whole.control
    # The control's own figure may move too, though by no more than the ratio.
    best_sensitivity = final_limit * whole.control / reach
    if any(best_sensitivity <= blind < sensitivity for blind in blind_limits):
        return True
    for part in fidelity.pooled_slices(traces, spread):
        final_limit, reach = _outlook(part, share)
        if part.ratio * reach > final_limit:
            return True
    return False


def _outlook(part: fidelity.Slice, share: float) -> tuple[float, float]:
    """The slice's limit once all rounds are in, and the factor by which its ratio could well have moved by then."""
    error = math.log(part.limit / fidelity.MARGIN) / Z
    final_limit = fidelity.MARGIN * math.exp(Z * error * math.sqrt(share))
    return final_limit, math.exp(_WITHIN_REACH * error * math.sqrt(1 - share))


def _choices_are_open(chosen: Sequence[choices.Chosen], finding: Finding, spread: float, blind: float) -> bool:
    greedy = [item for item in chosen if item.greedy]
    if not greedy:
        return False  # every other output is judged by itself
    if finding.outcome == "inconclusive":
        noise = float(np.median(np.concatenate([item.trace.control for item in greedy])))
        # No number of tokens shows an error that is within the margin.
        if fidelity.MARGIN * noise < blind:
            return True
    return GreedyTest([(item.trace, item.reference) for item in greedy], spread).leans_to_wrong()
