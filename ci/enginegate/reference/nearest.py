"""A model rounded to a recipe's formats with no calibration, for engines that come with no export to simulate."""

import functools
from typing import Any

import torch
from torch import nn

from enginegate.contract import Scorer
from enginegate.modeling import formats
from enginegate.modeling.linears import find_linears, layer_matrices, replace_linears
from enginegate.modeling.loading import load_model
from enginegate.plan.settings import Quant
from enginegate.reference.simulation import Rounding, SimulatedLinear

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
    group = formats.int4_group([weight.shape[1] for _, weight, _ in find_linears(model, names)])

    def prepare(name: str, values: torch.Tensor) -> torch.Tensor:
        return rounding(f"{name} input", values, torch.ones(()), inputs) if inputs else values

    def make(name: str, weight: torch.Tensor, bias: torch.Tensor | None) -> nn.Module:
        # How many values share a scale. In FP8 and NVFP4 the whole matrix does.
        shared = {"int8": weight.shape[1], "int4": group or weight.shape[1]}.get(weights, weight.numel())
        rounded = formats.nearest(weight.to(device).reshape(-1, shared), weights).view(weight.shape)
        return SimulatedLinear(rounded, bias, functools.partial(prepare, name))

    replace_linears(model, names, make)
    return model
