"""The direction gate, which sees a fault that is far smaller than rounding. Start at `judge_direction`.

Rounding pushes the log-probabilities every way, and a fault pushes them one way. For each knob of the reference, such
as one block's gain, the gate fits how far it would have to be turned to give the engine's error. It takes off what the
same fit gives for the control. What is left must stay within

    what a correct implementation may have + so many standard errors

docs/direction.md has the formulas.
"""

import math
import statistics
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from enginegate.contract import Floats
from enginegate.directions import PHASES, Kind, Knob, Phase, Slopes
from enginegate.gates import wording
from enginegate.gates.fault_names import describe, kinds_tested, place_of
from enginegate.gates.fidelity import MARGIN
from enginegate.gates.student_t import t_quantile
from enginegate.gates.verdict import DIRECTION_ALPHA, Finding

GATE = "direction"
LOOKS = 4
"""The gate may be asked this many times for one case, each time with more sequences."""
CORRECT_WITHIN = 0.015
"""No correct implementation turns a knob further. One constant that is rounded to bfloat16 is off by up to 0.4%."""
_WIDER: dict[Kind, float] = {"epsilon": 0.5, "rotary base": 0.05}
"""These move the output so little that other biases look like more of them. Their real faults are larger still."""
SHARED_NOISE = 0.1
"""Up to this share of one token's noise may be the same in every sequence, as where a kernel always rounds down."""
_CONTROL_DOUBT = 1.25
"""A correct engine's bias may be this factor more or less than the control's."""
FEWEST_SEQUENCES = 12
"""A phase with fewer, counted by their weights, is not tested."""
_WIDENING = 1.25
"""A fault adds to the scatter, and so widens its own limit. What a pass claims to have seen allows this much for it."""
WANTED = 0.2
"""More sequences are sent while the typical block could be off by more than this and pass."""
BLIND = 0.5
"""If it could still be off by this much, the gate sees nothing."""
_SUSPICIOUS = 3.5
"""So many standard errors keep the verdict open."""
_SHOWN = 3
_PLOT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Lean:
    """How far the engine's error leans along one knob, in one phase."""

    knob: Knob
    phase: Phase
    amount: float
    """By which the knob seems to be turned, beyond what rounding does to the control."""
    standard_error: float
    allowance: float
    """The most that a correct implementation may have."""
    limit: float
    would_fail: float
    """The least further turn, up or down, that would have taken this engine past the limit."""

    @property
    def share(self) -> float:
        """Of the limit. Beyond 1 or -1 fails."""
        return self.amount / self.limit

    @property
    def score(self) -> float:
        return abs(self.amount) / self.standard_error

    @property
    def is_suspicious(self) -> bool:
        """Unlikely to be chance, and not known to be within what a correct implementation may have."""
        return self.score > _SUSPICIOUS and abs(self.amount) + self.standard_error > self.allowance

    @property
    def is_one_block(self) -> bool:
        return self.knob.kind == "gain" and self.knob.layer is not None and self.phase == "both"


def leans_of(slopes: Slopes, units: Sequence[Hashable]) -> list[Lean]:
    """Every test of the gate. `units` has one entry for each sequence, and those with equal entries count as one."""
    alpha = DIRECTION_ALPHA / (2 * LOOKS * len(PHASES) * len(slopes.directions))
    membership = np.array([[unit == one for unit in units] for one in dict.fromkeys(units)], float)
    return [lean for phase in PHASES for lean in _leans_in(slopes, membership, phase, alpha)]


def _leans_in(slopes: Slopes, membership: Floats, phase: Phase, alpha: float) -> list[Lean]:
    index = PHASES.index(phase)
    information = membership @ slopes.information[:, index]
    seen = information.sum(axis=0) > 0
    if not seen.any():
        return []

    # A long sequence says more than a short one, but not in proportion, since its tokens share their errors.
    sizes = (information[:, seen] / information[:, seen].sum(axis=0)).mean(axis=1)
    weights = 1 / (1 + sizes * np.count_nonzero(sizes) / 2)
    shares = weights * sizes / (weights @ sizes)
    sequences = 1 / np.square(shares).sum()
    if sequences < FEWEST_SEQUENCES:
        return []
    total = weights @ information[:, seen]

    def by_unit(values: Floats, power: int = 1) -> Floats:
        terms: Floats = (membership @ values[:, index, seen]) * (weights[:, None] / total) ** power
        return terms

    engine = by_unit(slopes.engine)
    control = by_unit(slopes.control)
    engines_lean = engine.sum(axis=0)
    controls_lean = control.sum(axis=0)
    least, most = _control_factors(slopes)
    nearest = np.divide(engines_lean, controls_lean, out=np.ones_like(engines_lean), where=controls_lean != 0)
    factor = nearest.clip(least, most)
    # A fault must first make up for the engine's lean, and for all that the control could excuse.
    head_starts = np.maximum(abs(engines_lean - least * controls_lean), abs(engines_lean - most * controls_lean))
    terms = engine - factor * control
    amounts = terms.sum(axis=0)
    between_sequences = np.square(terms - shares[:, None] * amounts).sum(axis=0) * sequences / (sequences - 1)
    between_positions = by_unit(slopes.engine_scatter, 2) + factor**2 * by_unit(slopes.control_scatter, 2)
    errors = np.sqrt(np.maximum(between_sequences, between_positions.sum(axis=0)))
    token_noise = errors * math.sqrt(slopes.scored[:, index].sum())
    chance = t_quantile(alpha, sequences - 1)

    leans = []
    knobs = [direction.knob for direction, is_seen in zip(slopes.directions, seen, strict=True) if is_seen]
    for knob, amount, error, noise, head_start in zip(knobs, amounts, errors, token_noise, head_starts, strict=True):
        allowance = max(_WIDER.get(knob.kind, CORRECT_WITHIN), SHARED_NOISE * noise)
        limit = allowance + chance * error
        if error > 0:
            lean = Lean(
                knob=knob,
                phase=phase,
                amount=amount,
                standard_error=error,
                allowance=allowance,
                limit=limit,
                would_fail=_WIDENING * (limit + head_start),
            )
            leans.append(lean)
    return leans


def _control_factors(slopes: Slopes) -> tuple[float, float]:
    """The least and the greatest multiple of the control's lean that rounding may give the engine.

    A bias from rounding grows with the square of the noise, so a quieter engine may have less, and a noisier one more.
    """
    growth = min(slopes.noise_ratio, MARGIN) ** 2
    return min(1.0, growth) / _CONTROL_DOUBT, max(1.0, growth) * _CONTROL_DOUBT


def is_open(leans: Sequence[Lean]) -> bool:
    """Whether more sequences could change the verdict."""
    if any(abs(lean.share) > 1 for lean in leans):
        return False
    if any(lean.is_suspicious for lean in leans):
        return True
    changes = [lean.would_fail for lean in leans if lean.is_one_block]
    return not changes or statistics.median(changes) > WANTED


def judge_direction(leans: Sequence[Lean], sequences: int) -> Finding:
    """Does the engine's error lean along any knob, by more than chance and a correct implementation explain?"""
    blocks = [lean for lean in leans if lean.is_one_block]
    if not blocks:
        return Finding(GATE, "inconclusive", f"{sequences} sequences with scores are too few to tell a direction from.")
    typical = statistics.median(lean.would_fail for lean in blocks)
    dullest = max(blocks, key=lambda lean: lean.would_fail)
    figures = {
        "smallest_change": float(typical),
        "smallest_change_worst": float(dullest.would_fail),
        "worst_share": float(max(abs(lean.share) for lean in leans)),
        "sequences": sequences,
    }
    if over := sorted((lean for lean in leans if abs(lean.share) > 1), key=lambda lean: -lean.score):
        return Finding(GATE, "failed", _failure(over, len(leans), sequences), figures)
    if typical > BLIND:
        message = (
            f"a typical block could be off by {_percent(typical)} and pass (the most allowed is {_percent(BLIND)}). "
            "Try a wider precision."
        )
        return Finding(GATE, "inconclusive", message, figures)
    phases = [phase for phase in PHASES[1:] if any(lean.phase == phase for lean in leans)]
    summary = (
        f"over {sequences} sequences, the error points at no block and at no kind of fault. A change of "
        f"{_percent(typical)} in a typical block's output would have failed, and of {_percent(dullest.would_fail)} in "
        f"any of the {len(blocks)} blocks ({place_of(dullest.knob)} is the hardest to see). "
        f"Also tested: {kinds_tested(lean.knob for lean in leans)}; "
        f"apart: {' and '.join(phases) or 'neither prefill nor decode'}"
    )
    if unsettled := [lean for lean in leans if lean.is_suspicious]:
        lean = max(unsettled, key=lambda lean: abs(lean.share))
        fault = describe(lean.knob, lean.amount, phase=lean.phase)
        summary += f". Within its limit, but unlikely to be chance: {fault}"
    return Finding(GATE, "passed", summary, figures)


def _failure(over: Sequence[Lean], tests: int, sequences: int) -> str:
    lines = [f"the engine's error has a direction, which rounding has not. Over {sequences} sequences, it leans as if:"]
    first_of_each: dict[Knob, Lean] = {}
    for lean in over:
        first_of_each.setdefault(lean.knob, lean)
    for lean in list(first_of_each.values())[:_SHOWN]:
        fault = describe(lean.knob, lean.amount, phase=lean.phase)
        lines.append(f"  {fault} ({lean.score:.0f} standard errors; a change of {_percent(lean.limit)} fails)")
    lines.append(f"  extent: {len(over)} of the {tests} directions are over their limits")
    return "\n".join(lines)


def plot_of(values: Sequence[tuple[Knob, float]], measure: str) -> dict[str, Any] | None:
    """The fact `by_layer`, from a value for each block. The report plots it."""
    placed = [(knob.block, knob.layer, value) for knob, value in values if knob.layer is not None]
    if not placed:
        return None
    layers = 1 + max(layer for _, layer, _ in placed)
    blocks: dict[str, list[float | None]] = {}
    for block, layer, value in placed:
        blocks.setdefault(block, [None] * layers)[layer] = round(float(value), 2)
    return {"version": _PLOT_VERSION, "measure": measure, "blocks": blocks}


def _percent(share: float) -> str:
    return f"{wording.number(100 * share)}%"
