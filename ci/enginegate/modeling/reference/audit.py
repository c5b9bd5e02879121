"""Measures an export's scales directly, because the noise of quantized activations can hide a wrong one."""

from collections.abc import Sequence
from typing import Any

import torch

from enginegate.artifacts.model_files import layer_of
from enginegate.contract import LayerAudit, RangeAudit, Tokens
from enginegate.modeling.export import LARGEST, Export, QuantizedMatrix
from enginegate.modeling.linears import find_linears
from enginegate.modeling.reference.model import ReferenceModel

_BFLOAT16_STEP = 2.0**-8


def audit_weights(source: Any, export: Export, device: torch.device) -> list[LayerAudit]:
    return [
        _audit(name, weight.to(device), export.matrices[name].to(device))
        for name, weight, _ in find_linears(source, export.matrices)
        if weight.shape == export.matrices[name].shape
    ]


def audit_unquantized(
    source: Any, simulation: ReferenceModel, export: Export, device: torch.device
) -> list[LayerAudit]:
    """The simulation takes embeddings, norms and biases from the export, so it would share a defect in them."""
    theirs = dict(simulation.model.named_parameters())
    awq = any(matrix.number_format == "int4" for matrix in export.matrices.values())
    audits = []
    for name, original in source.named_parameters():
        module = name.rpartition(".")[0]
        quantized = module in export.matrices and name.endswith(".weight")
        holds_smoothing = awq and layer_of(name) is not None and "Norm" in type(source.get_submodule(module)).__name__
        if name in theirs and theirs[name].shape == original.shape and not quantized and not holds_smoothing:
            exported, original = theirs[name].to(device).float(), original.to(device).float()
            error = float(((exported - original).abs() / (original.abs() + 1e-4)).max())
            gain = float((exported * original).sum() / original.square().sum()) if original.any() else 1.0
            audits.append(
                LayerAudit(name=name, scales_valid=True, error=error, nearest_error=_BFLOAT16_STEP, gain=gain)
            )
    return audits


def _audit(name: str, source: torch.Tensor, matrix: QuantizedMatrix) -> LayerAudit:
    exported, source = matrix.dequantized(), source.float()
    folded = matrix.smoothing is None and matrix.number_format == "int4"
    if matrix.smoothing is not None:
        source = source / matrix.smoothing.to(source)
    elif folded:
        # AWQ moved this layer's smoothing into the norm before it, so recover it column by column.
        source = source * (exported * source).sum(dim=0) / source.square().sum(dim=0).clamp_min(1e-30)
    nearest = matrix.nearest(source)
    # An NVFP4 block of tiny weights may have a scale that rounds to zero.
    own = matrix.scale.float() + (1e-12 if matrix.number_format == "nvfp4" else 0)
    scales = [scale for scale in (own, matrix.second_scale, matrix.input_scale, matrix.smoothing) if scale is not None]
    return LayerAudit(
        name=name,
        scales_valid=all(bool((scale.isfinite() & (scale > 0)).all()) for scale in scales),
        error=float((exported - source).norm() / source.norm()),
        nearest_error=float((nearest - source).norm() / source.norm()),
        gain=float((exported * source).sum() / (nearest * source).sum()),
    )


def audit_ranges(simulation: ReferenceModel, sequences: Sequence[Tokens]) -> list[RangeAudit]:
    passes: dict[tuple[str, str, float], list[tuple[float, int, int]]] = {}

    def observe(name: str, values: torch.Tensor, scale: torch.Tensor, number_format: str) -> torch.Tensor:
        sizes, covered = values.abs(), float(scale) * LARGEST[number_format]
        seen = (float(sizes.max()), int((sizes > covered).sum()), sizes.numel())
        passes.setdefault((name, number_format, covered), []).append(seen)
        return values

    simulation.rounding.enabled, simulation.rounding.before = False, observe
    try:
        for tokens in sequences:
            simulation.logits(tokens, rows=1)
    finally:
        simulation.rounding.before = None
    audits = []
    for (name, number_format, covered), seen in passes.items():
        largest, beyond, count = zip(*seen, strict=True)
        clipped = sum(beyond) / sum(count)
        audits.append(
            RangeAudit(name=name, number_format=number_format, covered=covered, seen=max(largest), clipped=clipped)
        )
    return audits
