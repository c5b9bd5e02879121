"""Measures an export's scales directly, because the noise of quantized activations can hide a wrong one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from enginegate.artifacts.model_files import layer_of
from enginegate.contract import LayerAudit, RangeAudit, Tokens
from enginegate.modeling.export import LARGEST, Export, QuantizedMatrix
from enginegate.modeling.linears import find_linears
from enginegate.modeling.reference.model import ReferenceModel

_BFLOAT16_STEP = 2.0**-8
"""The largest share by which rounding to bfloat16 moves a value. It stands for an unquantized tensor's plain error."""
_NEAR_ZERO = 1e-4
"""Added to a value's size where an error is taken as a share of it, so that values near 0 do not dominate."""


@dataclass(frozen=True)
class _Observation:
    """The values that one scale met in one pass."""

    largest: float
    clipped: int
    count: int


def audit_weights(source: Any, export: Export, device: torch.device) -> list[LayerAudit]:
    """Set each quantized matrix against the one of the same name and shape in the model `source`."""
    return [
        _audit_matrix(name, weight.to(device), export.matrices[name].to(device))
        for name, weight, _ in find_linears(source, export.matrices)
        if weight.shape == export.matrices[name].shape
    ]


def audit_unquantized(
    source: Any, simulation: ReferenceModel, export: Export, device: torch.device
) -> list[LayerAudit]:
    """Set each tensor that the recipe should have left alone against the model `source`.

    The simulation takes embeddings, norms and biases from the export, so it would share a defect in them.
    """
    exported = dict(simulation.model.named_parameters())
    awq = any(matrix.number_format == "int4" for matrix in export.matrices.values())
    audits = []
    for name, original in source.named_parameters():
        module = name.rpartition(".")[0]
        comparable = name in exported and exported[name].shape == original.shape
        quantized = module in export.matrices and name.endswith(".weight")
        holds_smoothing = awq and layer_of(name) is not None and "Norm" in type(source.get_submodule(module)).__name__
        if comparable and not quantized and not holds_smoothing:
            audits.append(_audit_tensor(name, original.to(device).float(), exported[name].to(device).float()))
    return audits


def audit_ranges(simulation: ReferenceModel, sequences: Sequence[Tokens]) -> list[RangeAudit]:
    """Run the sequences with no rounding, and set each activation or KV scale against the values that it meets."""
    by_scale: dict[tuple[str, str, float], list[_Observation]] = {}

    def observe(name: str, values: torch.Tensor, scale: torch.Tensor, number_format: str) -> torch.Tensor:
        sizes = values.abs()
        covered = float(scale) * LARGEST[number_format]
        observation = _Observation(
            largest=float(sizes.max()), clipped=int((sizes > covered).sum()), count=sizes.numel()
        )
        by_scale.setdefault((name, number_format, covered), []).append(observation)
        return values

    simulation.rounding.enabled = False
    simulation.rounding.before = observe
    try:
        for tokens in sequences:
            simulation.logits(tokens, rows=1)
    finally:
        simulation.rounding.before = None
    audits = []
    for (name, number_format, covered), observations in by_scale.items():
        seen = max(one.largest for one in observations)
        clipped = sum(one.clipped for one in observations) / sum(one.count for one in observations)
        audits.append(RangeAudit(name=name, number_format=number_format, covered=covered, seen=seen, clipped=clipped))
    return audits


def _audit_tensor(name: str, source: torch.Tensor, exported: torch.Tensor) -> LayerAudit:
    errors = (exported - source).abs() / (source.abs() + _NEAR_ZERO)
    gain = 1.0
    if source.any():
        gain = float((exported * source).sum() / source.square().sum())
    return LayerAudit(name=name, scales_valid=True, error=float(errors.max()), nearest_error=_BFLOAT16_STEP, gain=gain)


def _audit_matrix(name: str, source: torch.Tensor, matrix: QuantizedMatrix) -> LayerAudit:
    exported = matrix.dequantized()
    source = source.float()
    if matrix.smoothing is not None:
        source = source / matrix.smoothing.to(source)
    elif matrix.number_format == "int4":
        # AWQ moved this layer's smoothing into the norm before it, so recover it column by column.
        source = source * (exported * source).sum(dim=0) / source.square().sum(dim=0).clamp_min(1e-30)
    nearest = matrix.nearest(source)
    return LayerAudit(
        name=name,
        scales_valid=_scales_valid(matrix),
        error=float((exported - source).norm() / source.norm()),
        nearest_error=float((nearest - source).norm() / source.norm()),
        gain=float((exported * source).sum() / (nearest * source).sum()),
    )


def _scales_valid(matrix: QuantizedMatrix) -> bool:
    """Whether every scale is a finite, positive number."""
    weight_scale = matrix.scale.float()
    if matrix.number_format == "nvfp4":
        # A block of tiny weights may have a scale that rounds to zero.
        weight_scale = weight_scale + 1e-12
    scales = (weight_scale, matrix.second_scale, matrix.input_scale, matrix.smoothing)
    return all(bool((scale.isfinite() & (scale > 0)).all()) for scale in scales if scale is not None)
