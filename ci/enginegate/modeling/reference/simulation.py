"""Quantized models, computed in ordinary floating point."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import DynamicCache

from enginegate.contract import Scorer
from enginegate.modeling.export import Export, KvScales, full_range_scale, int4_group, nearest, rounded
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
"""Where two configurations agree in these, the weights of one fit the other."""
_FORMATS: dict[Quant, tuple[str, str | None]] = {
    "fp8": ("fp8", "fp8"),
    "int8_wo": ("int8", None),
    "int8_sq": ("int8", "int8"),
    "int4_awq": ("int4", None),
    "w4a8_awq": ("int4", "fp8"),
    "nvfp4": ("nvfp4", "nvfp4"),
}
"""Each recipe's number formats: of the weights, and of their inputs."""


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
            scale = full_range_scale(values.abs().amax(), number_format)
        exact = values.float()
        if self.before:
            exact = self.before(name, exact, scale, number_format)
        if not self.enabled:
            return values
        return rounded(exact, scale.to(values.device), number_format).to(values.dtype)


class SimulatedLinear(nn.Linear):
    """A linear layer whose weights are already rounded, and whose inputs `prepare` smooths and rounds."""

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
    """Rounds keys and values as an FP8 cache would.

    It stores nothing. The cache is simply where every architecture hands over its keys and values.
    """

    def __init__(self, scales: KvScales, rounding: Rounding) -> None:
        super().__init__()
        self._scales = scales
        self._rounding = rounding

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer: int, *_: Any, **__: Any) -> Any:
        key_scale, value_scale = self._scales[layer]
        return (
            self._rounding(f"layer {layer} keys", keys, key_scale, "fp8"),
            self._rounding(f"layer {layer} values", values, value_scale, "fp8"),
        )


def simulate(scorer: Scorer, export: Export, rounding: Rounding, device: torch.device) -> Any:
    """The model that the export describes. Its matrices are worked out on `device`, one at a time, and stay there.

    With `scorer.round_to_nearest`, it is the original model rounded to the export's formats with no calibration.
    """
    if scorer.round_to_nearest:
        rounding.calibrated = False
        model = load_model(scorer.folder, scorer.dtype, scorer.attention)
    else:
        # The reference's configuration wins where the weights fit it, so a wrong one in the export shows.
        config_folder = scorer.folder if _same_dimensions(scorer.folder, export.folder) else export.folder
        model = export.skeleton(config_folder, scorer.dtype, scorer.attention)

    def make(name: str, original: torch.Tensor, bias: torch.Tensor | None) -> nn.Module:
        matrix = export.matrices[name].to(device)
        if scorer.round_to_nearest:
            weight = matrix.nearest(original.to(device))
            smoothing = None
        else:
            weight = matrix.dequantized()
            smoothing = matrix.smoothing
        input_scale = matrix.input_scale
        input_format = matrix.input_format

        def prepare(inputs: torch.Tensor) -> torch.Tensor:
            if smoothing is not None:
                inputs = inputs * smoothing.to(inputs)
            if input_scale is None:
                return inputs
            return rounding(f"{name} input", inputs, input_scale, input_format)

        return SimulatedLinear(weight.to(original.dtype), bias, prepare)

    replace_linears(model, export.matrices, make)
    return model


def _same_dimensions(folder: Path, other_folder: Path) -> bool:
    config = load_config(folder)
    other = load_config(other_folder)
    return all(getattr(config, name, None) == getattr(other, name, None) for name in _DIMENSIONS)


def round_to_nearest(scorer: Scorer, rounding: Rounding, device: torch.device) -> Any:
    """The original model rounded to the formats of `scorer.quant` with no calibration, where there is no export."""
    rounding.calibrated = False
    model = load_model(scorer.folder, scorer.dtype, scorer.attention)
    if scorer.quant is None:
        return model
    weight_format, input_format = _FORMATS[scorer.quant]
    names = layer_matrices(model)
    group = int4_group([weight.shape[1] for _, weight, _ in find_linears(model, names)])

    def prepare(name: str, inputs: torch.Tensor) -> torch.Tensor:
        if input_format is None:
            return inputs
        return rounding(f"{name} input", inputs, torch.ones(()), input_format)

    def make(name: str, weight: torch.Tensor, bias: torch.Tensor | None) -> nn.Module:
        if weight_format in ("fp8", "nvfp4"):
            sharing_a_scale = weight.numel()
        elif weight_format == "int4" and group:
            sharing_a_scale = group
        else:
            sharing_a_scale = weight.shape[1]
        groups = weight.to(device).reshape(-1, sharing_a_scale)
        rounded_weight = nearest(groups, weight_format).view(weight.shape)
        return SimulatedLinear(rounded_weight, bias, functools.partial(prepare, name))

    replace_linears(model, names, make)
    return model
