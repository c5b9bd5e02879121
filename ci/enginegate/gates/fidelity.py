"""The fidelity gate, which decides whether an engine computes the right numbers. Start at `judge_fidelity`.

Three models score the same tokens: the engine, the reference (float32), and a control (the reference at the engine's
precision). The control shows how far from the reference a correct engine may be.

1. A `Trace` holds the engine's and the control's distance from the reference at each position of one sequence.
2. `slices` groups the positions by phase, probe, batch size and so on, so that a narrow defect is not averaged away.
3. `measure` gives each slice the ratio of the engine's distance to the control's, and a limit for that ratio.
4. The gate fails if any slice is over its limit. It is inconclusive if the control is so noisy that a large error would
   pass. Otherwise it passes.

`verdict.Verdict` joins this finding with those of the other gates. docs/gates.md has the formulas.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from enginegate.gates import wording
from enginegate.gates.traces import FLOOR, Mask, Trace, name_trigger
from enginegate.gates.verdict import Finding, Z

MARGIN = 1.5
"""How much noisier than the control a correct engine's arithmetic may be."""
SEQUENCE_SPREAD = 0.12
"""How far a healthy sequence's log ratio strays however long it is, because its tokens share errors."""
PAIRED_SPREAD = 0.03
"""The least spread between two distances of one engine on the same tokens."""
NEAR_TIE = {"float32": 1e-4, "float16": 8e-3, "bfloat16": 2e-2}
"""Two experts whose scores are within this share of the scores' spread may come out in either order."""
TOKEN_SPREAD = 0.35
"""The least spread assumed of one token's log distance."""
WORST_TOKEN = 10.0
"""No token may be this many times further than the control's furthest."""
BLIND = 0.5
"""A gate that would let a typical error of this many nats pass sees nothing."""
BLIND_WHEN_ROUNDING = 2.0
"""Rounded activations drown small defects in any engine. The weights-only twin is what must see those."""
POSITION_EDGES = (0, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 2**31)
"""Each range between two of these is a slice."""
WRONG_NUMBERS = "the engine's token probabilities differ from the reference model's by more than rounding explains."
LEFT_TO_DIRECTION = "Rounding changes this model's routes, so small defects are left to the direction check."
OVERFLOW = "the model overflows at this precision, so there is no limit to hold the engine to. Try a wider dtype."

Selection = tuple[Trace, Mask]
"""Some of one sequence's positions."""


@dataclass(frozen=True)
class Slice:
    """The engine's error over one group of positions, set against the control's."""

    name: str
    ratio: float
    """`engine` over `control`."""
    limit: float
    """The largest ratio that passes."""
    engine: float
    """The typical distance from the reference, in nats."""
    control: float
    tokens: int

    @property
    def excess(self) -> float:
        """The ratio as a share of its limit. Above 1 fails."""
        return self.ratio / self.limit

    def __str__(self) -> str:
        tokens = "1 token" if self.tokens == 1 else f"{self.tokens} tokens"
        return (
            f"off by {wording.error(self.engine)} over {tokens}. That is {wording.ratio(self.ratio)} times what "
            f"rounding explains ({wording.error(self.control)}), and the limit is {wording.ratio(self.limit)} times"
        )


def judge_fidelity(
    traces: Sequence[Trace], blind: float = BLIND, spread: float = SEQUENCE_SPREAD, earlier: Sequence[Trace] = ()
) -> Finding:
    """Is the engine further from the reference than the control allows, in any slice?

    `earlier` are traces that passed before. They help to name a trigger, and play no part in the verdict.
    """
    if not traces:
        return Finding("fidelity", "failed", "the engine returned nothing to judge")
    if not all(np.isfinite(trace.engine).all() for trace in traces):
        return Finding("fidelity", "failed", "the engine's distance from the reference is not a number")
    if not all(np.isfinite(trace.control).all() for trace in traces):
        return Finding("fidelity", "inconclusive", OVERFLOW)

    measured = slices(traces, spread)
    whole = measured[0]
    worst = max(measured, key=lambda part: part.excess)
    sensitivity = whole.limit * whole.control
    figures = {
        "error": whole.engine,
        "control": whole.control,
        "sensitivity": sensitivity,
        "worst_ratio": worst.ratio,
        "worst_limit": worst.limit,
        "slices": len(measured),
    }
    if worst.excess > 1:
        over = sum(part.excess > 1 for part in measured)
        lines = [WRONG_NUMBERS, f"  all tokens: {whole}"]
        if worst is not whole:
            lines.append(f"  worst part ({worst.name}): {worst}")
        lines.append(f"  extent: {over} of the {len(measured)} groups of tokens are over their limits")
        if trigger := name_trigger(traces, earlier):
            lines.append(f"  trigger: {trigger}")
        return Finding("fidelity", "failed", "\n".join(lines), figures)
    if sensitivity > blind:
        message = (
            f"rounding alone moves this model's token probabilities by {wording.error(whole.control)}, so an engine "
            f"that is off by {wording.error(sensitivity)} would pass (the most allowed is {wording.error(blind)}). "
            "This precision hides defects here; try a wider one."
        )
        return Finding("fidelity", "inconclusive", message, figures)
    summary = (
        f"probabilities are off by {wording.error(whole.engine)} over {whole.tokens} tokens, {whole.ratio:.2f} times "
        f"what rounding explains; {wording.error(sensitivity)} would have failed"
    )
    return Finding("fidelity", "passed", summary, figures)


def slices(traces: Sequence[Trace], spread: float) -> list[Slice]:
    """Every slice that the gate tests. The first is the whole run, and the last is the single worst token."""
    groups: dict[str, list[Selection]] = {}
    for trace in traces:
        for name, mask in _memberships(trace):
            if mask.any():
                groups.setdefault(name, []).append((trace, mask))
    return [
        overall(traces, spread),
        *(measure(name, selections, spread) for name, selections in groups.items()),
        _worst_token(traces),
    ]


def pooled_slices(traces: Sequence[Trace], spread: float) -> list[Slice]:
    """The slices that further sequences would join: all but those of one named sequence or token."""
    of_one_sequence = tuple(f"{trace.name}, " for trace in traces)
    return [part for part in slices(traces, spread)[:-1] if not part.name.startswith(of_one_sequence)]


def measure(name: str, selections: Sequence[Selection], spread: float = SEQUENCE_SPREAD) -> Slice:
    """Work out one slice's ratio and limit.

    It averages each sequence's log ratio, then the sequences, each weighted by how precise it is. The variance comes
    from the control alone, so a defect cannot widen its own limit.
    """
    units: dict[Hashable, list[Selection]] = {}
    for trace, mask in selections:
        units.setdefault(trace.unit, []).append((trace, mask))
    engine_logs, control_logs, weights = np.array([_measure_unit(members, spread) for members in units.values()]).T
    engine = math.exp(np.average(engine_logs, weights=weights))
    control = math.exp(np.average(control_logs, weights=weights))
    # The weights are inverse variances, so this is Z standard errors.
    limit = MARGIN * math.exp(Z / math.sqrt(weights.sum()))
    tokens = sum(int(mask.sum()) for _, mask in selections)
    return Slice(name, engine / control, limit, engine, control, tokens)


def overall(traces: Sequence[Trace], spread: float = SEQUENCE_SPREAD) -> Slice:
    """The slice of every position."""
    return measure("overall", [(trace, np.ones_like(trace.decoding)) for trace in traces], spread)


def nearer_to(traces: Sequence[Trace]) -> Slice:
    """Set one engine's distances from two references, held as `engine` and `control`, against each other.

    Both come from the same arithmetic, so no margin for it applies.
    """
    scatter = float(np.std([math.log(overall([trace]).ratio) for trace in traces]))
    spread = min(max(PAIRED_SPREAD, scatter), 2 * SEQUENCE_SPREAD)
    whole = overall(traces, spread)
    return replace(whole, limit=whole.limit / MARGIN)


def _measure_unit(members: Sequence[Selection], spread: float) -> tuple[float, float, float]:
    """For sequences that count as one: the engine's mean log distance, the control's, and their weight."""
    engine = np.log(np.concatenate([trace.engine[mask] for trace, mask in members]) + FLOOR)
    control = np.log(np.concatenate([trace.control[mask] for trace, mask in members]) + FLOOR)
    control_variances = [float(np.log(trace.control + FLOOR).var()) for trace, _ in members]
    token_variance = max(TOKEN_SPREAD**2, *control_variances)
    tokens = max(mask.sum() for _, mask in members)
    variance = 2 * token_variance / tokens + spread**2
    return engine.mean(), control.mean(), 1 / variance


def _memberships(trace: Trace) -> Iterator[tuple[str, Mask]]:
    """The name of each slice that this sequence may be part of, with its positions in that slice."""
    for phase, mask in (("prefill", ~trace.decoding), ("decode", trace.decoding)):
        yield phase, mask
        yield f"{trace.probe}, {phase}", mask
        yield f"{trace.name}, {phase}", mask
        yield f"{phase}, batch of {trace.batch}", mask
        if trace.adapter:
            yield f"{phase}, adapter {trace.adapter}", mask
        if trace.reused:
            yield f"{phase}, reused prefix", mask
        for low, high in itertools.pairwise(POSITION_EDGES):
            in_range = (trace.positions >= low) & (trace.positions < high)
            yield f"{phase}, positions {low} to {high - 1}", mask & in_range


def _worst_token(traces: Sequence[Trace]) -> Slice:
    worst = max(traces, key=lambda trace: trace.engine.max())
    engine = worst.engine.max() + FLOOR
    control = max(trace.control.max() for trace in traces) + FLOOR
    name = f"{worst.name}, position {worst.positions[worst.engine.argmax()]}"
    return Slice(name, engine / control, WORST_TOKEN, engine, control, 1)
