"""Measures an export's scales directly, because the noise of quantized activations can hide a wrong one."""

from collections.abc import Sequence
from typing import Any

import torch

from enginegate.contract import LayerAudit, RangeAudit, Tokens
from enginegate.modeling.export import Export, QuantizedMatrix
from enginegate.modeling.linears import find_linears
from enginegate.reference.model import ReferenceModel


def audit_weights(source: Any, export: Export, device: torch.device) -> list[LayerAudit]:
    return [
        _audit(name, weight.to(device), export.matrices[name])
        for name, weight, _ in find_linears(source, export.matrices)
        if weight.shape == export.matrices[name].shape
    ]


def _audit(name: str, source: torch.Tensor, matrix: QuantizedMatrix) -> LayerAudit:
    exported, source = matrix.dequantized().to(source.device), source.float()
    folded = matrix.smoothing is None and matrix.number_format == "int4"
    if matrix.smoothing is not None:
        source = source / matrix.smoothing.to(source)
    elif folded:
        # AWQ moved this layer's smoothing into the norm before it, so recover it column by column.
        source = source * (exported * source).sum(dim=0) / source.square().sum(dim=0).clamp_min(1e-30)
    nearest = matrix.nearest(source)
    scales = [scale for scale in (matrix.scale, matrix.input_scale, matrix.smoothing) if scale is not None]
    return LayerAudit(
        name=name,
        scales_valid=all(bool((scale.isfinite() & (scale > 0)).all()) for scale in scales),
        error=float((exported - source).norm() / source.norm()),
        nearest_error=float((nearest - source).norm() / source.norm()),
        gain=float((exported * source).sum() / (nearest * source).sum()),
    )


def audit_ranges(simulation: ReferenceModel, sequences: Sequence[Tokens]) -> list[RangeAudit]:
    seen: dict[str, list[tuple[float, float, int, int]]] = {}

    def observe(name: str, values: torch.Tensor, covered: float) -> torch.Tensor:
        sizes = values.abs()
        seen.setdefault(name, []).append((covered, float(sizes.max()), int((sizes > covered).sum()), sizes.numel()))
        return values

    simulation.rounding.enabled, simulation.rounding.before = False, observe
    try:
        for tokens in sequences:
            simulation.logits(tokens, rows=1)
    finally:
        simulation.rounding.before = None
    audits = []
    for name, passes in seen.items():
        covered, largest, beyond, count = zip(*passes, strict=True)
        audits.append(RangeAudit(name=name, covered=covered[0], seen=max(largest), clipped=sum(beyond) / sum(count)))
    return audits
