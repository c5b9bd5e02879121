"""What a quantization recipe cost, and whether its exported scales are sound."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from enginegate.artifacts.model_files import layer_of
from enginegate.contract import LayerAudit, RangeAudit
from enginegate.gates import wording
from enginegate.gates.fidelity import nearer_to, overall
from enginegate.gates.traces import Trace
from enginegate.gates.verdict import Finding, GateOutcome

QUALITY_SPREAD = 0.2
"""Two recipes differ from sequence to sequence more than two runs of one do."""
SHARED_SCALE_ALLOWANCE = 3.0
"""Fused projections share one scale, which makes each a little coarser than rounding it alone."""
NEGLIGIBLE_ERROR = 1e-6
"""Allowed on top of that, for a matrix that plain rounding gets exactly."""
GAIN_TOLERANCE = 0.03
"""An exported matrix must come back at its source's size to within this share."""
MOST_CLIPPED = 0.01
"""The share of values that an activation's scale may clip."""
MOST_UNUSED_RANGE = {"int8": 64.0, "fp8": 4096.0, "nvfp4": 4096.0}
"""How many times its largest value a scale may cover.

FP8 floats, so it loses nothing to a wide range until ordinary values become subnormal. So do NVFP4's scales.
"""
UNRELATED_GAIN = 0.2
UNRELATED_ERROR = 1.2
"""A tensor with less gain and more error than these has nothing in common with its source."""
_SUSPECTS_SHOWN = 3
_BLOCK_SIGNS = {
    "norm": ("norm",),
    "mixer": ("linear_attn", ".conv."),
    "attention": ("attn", "attention"),
    "mlp": ("mlp", "moe", "experts", "feed_forward"),
}
"""What a tensor's name holds, in each kind of block."""


def judge_quality(traces: Sequence[Trace], budget: float | None) -> Finding:
    """Does the recipe cost much more than plain rounding, or more than the case's budget?

    The traces hold distances from the unquantized model; their control is plain rounding.
    """
    if not traces or not all(np.isfinite(trace.engine).all() for trace in traces):
        return Finding("quality", "failed", "the engine returned nothing finite to judge")
    if not all(np.isfinite(trace.control).all() for trace in traces):
        return Finding("quality", "inconclusive", "plain rounding overflows at this precision. Try a wider dtype.")
    cost = overall(traces, QUALITY_SPREAD)
    figures = {"cost": cost.engine, "control": cost.control, "ratio": cost.ratio, "limit": cost.limit}
    summary = (
        f"quantization moves token probabilities by {wording.error(cost.engine)} from the original's, "
        f"{cost.ratio:.2f} times what plain rounding does; the limit is {cost.limit:.2f} times"
    )
    if budget:
        summary += f". In the budget's unit that is {wording.number(cost.engine)}, and the budget is {budget:g}"
    over_budget = budget is not None and cost.engine > budget
    outcome: GateOutcome = "failed" if cost.excess > 1 or over_budget else "passed"
    return Finding("quality", outcome, summary, figures)


def judge_kv_scales(traces: Sequence[Trace]) -> Finding:
    """Does the engine use the calibrated scales of its KV cache?

    Each trace's `control` is the engine's distance from a simulation that ignores them. Another scale rounds no
    worse, so fidelity cannot see it. But it rounds differently, and the engine's errors then follow the wrong
    simulation.
    """
    nearer = nearer_to(traces)
    summary = (
        f"the engine is {nearer.ratio:.2f} times as far from its own scales as from 1.0; "
        f"the limit is {nearer.limit:.2f}"
    )
    outcome: GateOutcome = "failed" if nearer.ratio > nearer.limit else "passed"
    return Finding("KV scales", outcome, summary, {"ratio": nearer.ratio, "limit": nearer.limit})


def judge_scales(layers: Sequence[LayerAudit], ranges: Sequence[RangeAudit], from_source: bool) -> Finding:
    """Does each exported tensor match its source, and does each calibrated scale fit its values?

    Without `from_source`, the export may come from a rearranged copy of the model that it is set against.
    """
    if not from_source:
        # A tensor unrelated to its source is either that or so wrong that the quality gate cannot miss it.
        layers = [layer for layer in layers if not _unrelated(layer)]
    if not layers and not ranges:
        return Finding("scales", "inconclusive", "no exported matrix has the name and shape of one in the source model")
    problems = [problem for problem in (*map(_wrong_layer, layers), *map(_wrong_range, ranges)) if problem]
    summary = f"{len(layers)} tensors match their source, and {len(ranges)} scales fit their values"
    return Finding.of("scales", problems, summary)


def suspects_in(layers: Sequence[LayerAudit], from_source: bool) -> list[dict[str, Any]]:
    """The wrong tensors as a check's `suspects`, furthest off first. The files show them, so they need no trial."""
    wrong = [layer for layer in layers if _wrong_layer(layer) and (from_source or not _unrelated(layer))]
    wrong.sort(key=lambda layer: -layer.error)
    return [
        {"layer": layer_of(layer.name), "block": _block_of(layer.name), "sentence": _wrong_layer(layer)}
        for layer in wrong[:_SUSPECTS_SHOWN]
    ]


def _block_of(tensor: str) -> str:
    return next((block for block, signs in _BLOCK_SIGNS.items() if any(sign in tensor for sign in signs)), "weights")


def _unrelated(layer: LayerAudit) -> bool:
    return abs(layer.gain) < UNRELATED_GAIN and layer.error > UNRELATED_ERROR


def _wrong_layer(layer: LayerAudit) -> str | None:
    if not layer.scales_valid:
        return f"{layer.name} has a scale that is not a positive number"
    # On a coarse grid, the scale that gives the least error shrinks a matrix by about that error squared.
    if abs(layer.gain - 1) > max(GAIN_TOLERANCE, 2 * layer.nearest_error**2):
        return f"{layer.name} comes back {layer.gain:.2f} times as large as its source"
    if layer.error > SHARED_SCALE_ALLOWANCE * layer.nearest_error + NEGLIGIBLE_ERROR:
        return f"{layer.name} is {layer.error:.1%} off its source; plain rounding is {layer.nearest_error:.1%} off"
    return None


def _wrong_range(scale: RangeAudit) -> str | None:
    if scale.clipped > MOST_CLIPPED:
        return f"the scale of {scale.name} covers {scale.covered:.3g}, which clips {scale.clipped:.1%} of values"
    if not scale.covered <= MOST_UNUSED_RANGE[scale.number_format] * scale.seen:
        return f"the scale of {scale.name} covers {scale.covered:.3g}, but values reach only {scale.seen:.3g}"
    return None
