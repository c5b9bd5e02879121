"""Quantized models, computed in ordinary floating point."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import DynamicCache

from enginegate.contract import Scorer
from enginegate.modeling import export
from enginegate.modeling import export as formats
from enginegate.modeling.export import Export
from enginegate.modeling.linears import find_linears, layer_matrices, replace_linears
from enginegate.modeling.loading import load_config, load_model
from enginegate.plan.settings import Quant

_DIMENSIONS = (
    "model_type",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)


@dataclass
class Rounding:
    """How one model rounds its activations. Its layers share this, so it can change between passes."""

    enabled: bool = True
    calibrated: bool = True
    """Otherwise each tensor is scaled by its own largest value."""
    before: Callable[[str, torch.Tensor, torch.Tensor, str], torch.Tensor] | None = None
    """Sees the name, the values, their scale and the format, and may change the values."""

    def __call__(self, name: str, values: torch.Tensor, scale: torch.Tensor, number_format: str) -> torch.Tensor:
        if not self.calibrated:
            scale = formats.full_range_scale(values.abs().amax(), number_format)
        exact = values.float()
        if self.before:
            exact = self.before(name, exact, scale, number_format)
        if not self.enabled:
            return values
        return formats.rounded(exact, scale.to(values.device), number_format).to(values.dtype)


class SimulatedLinear(nn.Linear):
    def __init__(
        self, weight: torch.Tensor, bias: torch.Tensor | None, prepare: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias is not None, device="meta")
        self.weight = nn.Parameter(weight, requires_grad=False)
        if bias is not None:
            self.bias = nn.Parameter(bias, requires_grad=False)
        self._prepare = prepare

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return super().forward(self._prepare(inputs))


class RoundingCache(DynamicCache):  # type: ignore[misc]
    """Stores nothing. The cache is simply where every architecture hands over its keys and values."""

    def __init__(self, scales: dict[int, tuple[torch.Tensor, torch.Tensor]], rounding: Rounding) -> None:
        super().__init__()
        self._scales, self._rounding = scales, rounding

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer: int, *_: Any, **__: Any) -> Any:
        key_scale, value_scale = self._scales[layer]
        return (
            self._rounding(f"layer {layer} keys", keys, key_scale, "fp8"),
            self._rounding(f"layer {layer} values", values, value_scale, "fp8"),
        )


def simulate(scorer: Scorer, export: Export, rounding: Rounding, device: torch.device) -> Any:
    """The matrices are worked out on `device`, one at a time, and stay there."""
    if scorer.round_to_nearest:
        rounding.calibrated = False
        model = load_model(scorer.folder, scorer.dtype, scorer.attention)
    else:
        # The reference's configuration wins where the weights fit it, so a wrong one in the export shows.
        ours, theirs = load_config(scorer.folder), load_config(export.folder)
        fits = all(getattr(ours, name, None) == getattr(theirs, name, None) for name in _DIMENSIONS)
        model = export.skeleton(scorer.folder if fits else export.folder, scorer.dtype, scorer.attention)

    def make(name: str, original: torch.Tensor, bias: torch.Tensor | None) -> nn.Module:
        matrix = export.matrices[name].to(device)
        weight = matrix.nearest(original.to(device)) if scorer.round_to_nearest else matrix.dequantized()
        smoothing = None if scorer.round_to_nearest else matrix.smoothing
        input_scale, number_format = matrix.input_scale, matrix.input_format

        def prepare(inputs: torch.Tensor) -> torch.Tensor:
            if smoothing is not None:
                inputs = inputs * smoothing.to(inputs)
            return inputs if input_scale is None else rounding(f"{name} input", inputs, input_scale, number_format)

        return SimulatedLinear(weight.to(original.dtype), bias, prepare)

    replace_linears(model, export.matrices, make)
    return model


_FORMATS: dict[Quant, tuple[str, str | None]] = {
    "fp8": ("fp8", "fp8"),
    "int8_wo": ("int8", None),
    "int8_sq": ("int8", "int8"),
    "int4_awq": ("int4", None),
    "w4a8_awq": ("int4", "fp8"),
    "nvfp4": ("nvfp4", "nvfp4"),
}
"""Of the weights and of their inputs."""


def round_to_nearest(scorer: Scorer, rounding: Rounding, device: torch.device) -> Any:
    rounding.calibrated = False
    model = load_model(scorer.folder, scorer.dtype, scorer.attention)
    if scorer.quant is None:
        return model
    (weights, inputs), names = _FORMATS[scorer.quant], layer_matrices(model)
    group = export.int4_group([weight.shape[1] for _, weight, _ in find_linears(model, names)])

    def prepare(name: str, values: torch.Tensor) -> torch.Tensor:
        return rounding(f"{name} input", values, torch.ones(()), inputs) if inputs else values

    def make(name: str, weight: torch.Tensor, bias: torch.Tensor | None) -> nn.Module:
        # How many values share a scale. In FP8 and NVFP4 the whole matrix does.
        shared = {"int8": weight.shape[1], "int4": group or weight.shape[1]}.get(weights, weight.numel())
        rounded = export.nearest(weight.to(device).reshape(-1, shared), weights).view(weight.shape)
        return SimulatedLinear(rounded, bias, functools.partial(prepare, name))

    replace_linears(model, names, make)
    return model
