"""The fidelity gate: is the engine further from the reference than the control is? See docs/gates.md."""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from enginegate.gates.traces import FLOOR, Mask, Trace, name_trigger
from enginegate.gates.verdict import Finding, Z
from enginegate.plan.settings import Settings
from enginegate.plan.shape import Shape

MARGIN = 1.5
"""How much noisier than the control a correct engine's arithmetic may be."""
SEQUENCE_SPREAD = 0.12
"""How far a healthy sequence's log ratio strays however long it is, because its tokens share errors."""
PAIRED_SPREAD = 0.03
"""The least spread between two distances of one engine on the same tokens."""
ROUTED_SPREAD = 0.45
"""The same for a mixture of experts in half precision, where one token routed otherwise colours all that follow."""
ROUTED_ROUNDS = 4
"""Such an engine gets each probe this many times, with new text, to win back some of what that spread costs."""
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


@dataclass(frozen=True)
class Slice:
    name: str
    ratio: float
    limit: float
    engine: float
    control: float
    tokens: int

    @property
    def excess(self) -> float:
        return self.ratio / self.limit

    def __str__(self) -> str:
        return (
            f"{self.name}: error {self.engine:.2g} nats, {self.ratio:.3g} times the control's {self.control:.2g}; "
            f"the limit is {self.limit:.3g} times ({self.tokens} tokens)"
        )


def sequence_spread(shape: Shape, settings: Settings, weights_only: bool) -> float:
    rounding = settings.dtype != "float32" or (settings.rounds_activations and not weights_only)
    return ROUTED_SPREAD if shape.experts and rounding else SEQUENCE_SPREAD


def measure(name: str, parts: Sequence[tuple[Trace, Mask]], spread: float = SEQUENCE_SPREAD) -> Slice:
    """Average each sequence's log ratio, then the sequences, each weighted by how precise it is.

    The variance comes from the control alone, so a defect cannot widen its own limit.
    """
    units: dict[Hashable, list[tuple[Trace, Mask]]] = {}
    for part in parts:
        units.setdefault(part[0].unit, []).append(part)
    rows = []
    for members in units.values():
        engine = np.log(np.concatenate([trace.engine[mask] for trace, mask in members]) + FLOOR)
        control = np.log(np.concatenate([trace.control[mask] for trace, mask in members]) + FLOOR)
        scatter = max(TOKEN_SPREAD**2, *(float(np.log(trace.control + FLOOR).var()) for trace, _ in members))
        tokens = max(mask.sum() for _, mask in members)
        rows.append((engine.mean(), control.mean(), 1 / (2 * scatter / tokens + spread**2)))
    engines, controls, weights = np.array(rows).T
    typical, noise = (math.exp(np.average(logs, weights=weights)) for logs in (engines, controls))
    limit = MARGIN * math.exp(Z / math.sqrt(weights.sum()))
    return Slice(name, typical / noise, limit, typical, noise, sum(int(mask.sum()) for _, mask in parts))


def overall(traces: Sequence[Trace], spread: float = SEQUENCE_SPREAD) -> Slice:
    return measure("overall", [(trace, np.ones_like(trace.decoding)) for trace in traces], spread)


def nearer_to(traces: Sequence[Trace]) -> Slice:
    """Sets one engine's distances from two references against each other, so no margin for arithmetic applies."""
    scatter = float(np.std([math.log(overall([trace]).ratio) for trace in traces]))
    whole = overall(traces, min(max(PAIRED_SPREAD, scatter), 2 * SEQUENCE_SPREAD))
    return replace(whole, limit=whole.limit / MARGIN)


def slices(traces: Sequence[Trace], spread: float) -> list[Slice]:
    groups: dict[str, list[tuple[Trace, Mask]]] = {}
    for trace in traces:
        for name, mask in _memberships(trace):
            if mask.any():
                groups.setdefault(name, []).append((trace, mask))
    return [
        overall(traces, spread),
        *(measure(name, parts, spread) for name, parts in groups.items()),
        _worst_token(traces),
    ]


def _memberships(trace: Trace) -> Iterator[tuple[str, Mask]]:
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
            yield (
                f"{phase}, positions {low} to {high - 1}",
                mask & (trace.positions >= low) & (trace.positions < high),
            )


def _worst_token(traces: Sequence[Trace]) -> Slice:
    trace = max(traces, key=lambda trace: trace.engine.max())
    engine, control = trace.engine.max() + FLOOR, max(trace.control.max() for trace in traces) + FLOOR
    name = f"{trace.name}, position {trace.positions[trace.engine.argmax()]}"
    return Slice(name, engine / control, WORST_TOKEN, engine, control, 1)


def judge_fidelity(
    traces: Sequence[Trace], blind: float = BLIND, spread: float = SEQUENCE_SPREAD, earlier: Sequence[Trace] = ()
) -> Finding:
    """`earlier` are traces that passed before. They help to name a trigger, and play no part in the verdict."""
    if not traces:
        return Finding("fidelity", "failed", "the engine returned nothing to judge")
    if not all(np.isfinite(trace.engine).all() for trace in traces):
        return Finding("fidelity", "failed", "the engine's distance from the reference is not a number")
    if not all(np.isfinite(trace.control).all() for trace in traces):
        message = (
            "the control overflows at this precision, so there is no limit to hold the engine to. Try a wider dtype."
        )
        return Finding("fidelity", "inconclusive", message)

    measured = slices(traces, spread)
    whole, worst = measured[0], max(measured, key=lambda part: part.excess)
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
        lines = [f"{over} of {len(measured)} slices are over their limits.", f"  worst slice: {worst}"]
        lines += [f"  {whole}"] if worst is not whole else []
        lines += [f"  trigger: {trigger}"] if (trigger := name_trigger(traces, earlier)) else []
        return Finding("fidelity", "failed", "\n".join(lines), figures)
    if sensitivity > blind:
        message = (
            f"the control itself is {whole.control:.2g} nats from the reference, so an error of {sensitivity:.2g} "
            f"would pass (the most allowed is {blind:g}). This precision hides defects here; try a wider one."
        )
        return Finding("fidelity", "inconclusive", message, figures)
    summary = (
        f"error {whole.engine:.2g} nats, {whole.ratio:.2f} times the control's, over {whole.tokens} tokens; "
        f"{sensitivity:.2g} would have failed"
    )
    return Finding("fidelity", "passed", summary, figures)
