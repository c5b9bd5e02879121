"""Defects of an engine that misreads a healthy checkpoint in block FP8."""

from collections.abc import Callable
from typing import Any

import torch

from enginegate.modeling.weights.stored import Part
from enginegate.tools.drill.wrapper import Patches


def block_scale_reciprocal(patches: Patches) -> None:
    """The scales are called `weight_scale_inv`, which invites dividing by them."""
    _misread_scales(patches, torch.reciprocal)


def block_scale_transposed(patches: Patches) -> None:
    """The scales are read column by column, as some kernels want them stored."""
    _misread_scales(patches, lambda scales: scales.reshape(scales.shape[::-1]).T.contiguous())


def gate_scale_for_up(patches: Patches) -> None:
    """An expert's gate and up matrices are fused, and the first half's scales serve for both."""
    for expert in patches.modules("Expert"):
        gate, up = expert.inner
        up._held[_scale_of(up)] = gate._held[_scale_of(gate)]


def _misread_scales(patches: Patches, misread: Callable[[torch.Tensor], torch.Tensor]) -> None:
    for linear in patches.modules("QuantizedLinear"):
        scale = _scale_of(linear)
        linear._held[scale] = misread(linear._held[scale])


def _scale_of(linear: Any) -> Part:
    (source,) = linear._matrix.sources()
    scale: Part = source.weight.parts["scale"]
    return scale
