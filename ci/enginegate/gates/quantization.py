"""What a quantization recipe cost, and whether its exported scales are sound."""

from collections.abc import Sequence

import numpy as np

from enginegate.contract import LayerAudit, RangeAudit
from enginegate.gates.fidelity import nearer_to, overall
from enginegate.gates.traces import Trace
from enginegate.gates.verdict import Finding

QUALITY_SPREAD = 0.2
"""Two recipes differ from sequence to sequence more than two runs of one do."""
SHARED_SCALE_ALLOWANCE = 3.0
"""Fused projections share one scale, which makes each a little coarser than rounding it alone."""
GAIN_TOLERANCE = 0.03
MOST_CLIPPED = 0.01
MOST_UNUSED_RANGE = {"int8": 64.0, "fp8": 4096.0, "nvfp4": 4096.0}
"""FP8 floats, so it loses nothing to a wide range until ordinary values become subnormal. So do NVFP4's scales."""


def judge_quality(traces: Sequence[Trace], budget: float | None) -> Finding:
    """The traces hold distances from the unquantized model; their control is plain rounding."""
    if not traces or not all(np.isfinite(trace.engine).all() for trace in traces):
        return Finding("quality", "failed", "the engine returned nothing finite to judge")
    if not all(np.isfinite(trace.control).all() for trace in traces):
        return Finding("quality", "inconclusive", "plain rounding overflows at this precision. Try a wider dtype.")
    cost = overall(traces, QUALITY_SPREAD)
    figures = {"cost": cost.engine, "control": cost.control, "ratio": cost.ratio, "limit": cost.limit}
    summary = (
        f"the recipe costs {cost.engine:.2g} nats against the original, {cost.ratio:.2f} times what plain rounding "
        f"costs; the limit is {cost.limit:.2f} times"
    )
    summary += f", and the budget {budget:g} nats" if budget else ""
    failed = cost.excess > 1 or (budget is not None and cost.engine > budget)
    return Finding("quality", "failed" if failed else "passed", summary, figures)


def judge_kv_scales(traces: Sequence[Trace]) -> Finding:
    """Each trace's `control` is the engine's distance from a simulation that ignores the calibrated KV scales.

    Another scale rounds no worse, so fidelity cannot see it. But it rounds differently, and the engine's errors
    then follow the wrong simulation.
    """
    nearer = nearer_to(traces)
    limit = nearer.limit
    summary = f"the engine is {nearer.ratio:.2f} times as far from its own scales as from 1.0; the limit is {limit:.2f}"
    return Finding(
        "KV scales", "failed" if nearer.ratio > limit else "passed", summary, {"ratio": nearer.ratio, "limit": limit}
    )


def judge_scales(layers: Sequence[LayerAudit], ranges: Sequence[RangeAudit], from_source: bool) -> Finding:
    """Without `from_source`, the export may come from a rearranged copy of the model that it is set against."""
    # A tensor unrelated to its source is either that or so wrong that the quality gate cannot miss it.
    layers = [layer for layer in layers if from_source or not (abs(layer.gain) < 0.2 and layer.error > 1.2)]
    if not layers and not ranges:
        return Finding("scales", "inconclusive", "no exported matrix has the name and shape of one in the source model")
    problems = []
    for layer in layers:
        if not layer.scales_valid:
            problems.append(f"{layer.name} has a scale that is not a positive number")
        elif abs(layer.gain - 1) > GAIN_TOLERANCE:
            problems.append(f"{layer.name} comes back {layer.gain:.2f} times as large as its source")
        elif layer.error > SHARED_SCALE_ALLOWANCE * layer.nearest_error + 1e-6:
            problems.append(
                f"{layer.name} is {layer.error:.1%} off its source; plain rounding is {layer.nearest_error:.1%} off"
            )
    for scale in ranges:
        if scale.clipped > MOST_CLIPPED:
            problems.append(
                f"the scale of {scale.name} covers {scale.covered:.3g}, which clips {scale.clipped:.1%} of values"
            )
        elif not scale.covered <= MOST_UNUSED_RANGE[scale.number_format] * scale.seen:
            problems.append(
                f"the scale of {scale.name} covers {scale.covered:.3g}, but values reach only {scale.seen:.3g}"
            )
    return Finding.of(
        "scales",
        problems,
        f"{len(layers)} tensors match their source, and {len(ranges)} scales fit their values",
    )
