"""Quantized models, computed in ordinary floating point. Their weights are deferred, so any of them can be streamed."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import DynamicCache

from enginegate.contract import Scorer
from enginegate.errors import Unsupported
from enginegate.launch.blame import OurLimit
from enginegate.modeling.deferred import Deferred, change_parameters, deferred_model, place
from enginegate.modeling.export import Grid, KvScales, int4_group, rounded
from enginegate.modeling.linears import (
    Preparation,
    is_linear,
    matrix_of,
    quantized_linears,
    quantized_source,
    require_no_other_rounding,
)
from enginegate.modeling.loading import load_config, text_modules
from enginegate.modeling.routed import separate_experts
from enginegate.modeling.weights import open_checkpoint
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
_ATTENTION_LAYERS = ("full_attention", "sliding_attention", "chunked_attention")
_GRIDS: dict[Quant, tuple[Grid, Grid | None]] = {
    "fp8": (Grid("fp8"), Grid("fp8")),
    "int8_wo": (Grid("int8", rows=1), None),
    "int8_sq": (Grid("int8", rows=1), Grid("int8")),
    "int4_awq": (Grid("int4", rows=1), None),
    "w4a8_awq": (Grid("int4", rows=1), Grid("fp8")),
    "nvfp4": (Grid("nvfp4"), Grid("nvfp4")),
}
"""How each recipe rounds weights, and their inputs. INT4's groups follow from the model's widths."""


@dataclass
class Rounding:
    """How one model rounds its activations. Its layers share this, so it can change between passes."""

    enabled: bool = True
    dynamic: bool = False
    """Round too where no scale is calibrated. Engines differ in whether and how they do, so only a control does."""
    before: Callable[[str, torch.Tensor, torch.Tensor | None, str], torch.Tensor] | None = None
    """Sees the name, the values, their scale and the format, and may change the values."""

    def __call__(self, name: str, values: torch.Tensor, grid: Grid, scale: torch.Tensor | None) -> torch.Tensor:
        if scale is None and not self.dynamic:
            return values
        exact = values.detach().float()
        if self.before:
            exact = self.before(name, exact, scale, grid.number_format)
        if not self.enabled:
            return values
        if scale is None:
            result = grid.nearest(exact).to(values.dtype)
        else:
            result = rounded(exact, scale.to(values.device), grid.number_format).to(values.dtype)
        if values.requires_grad:
            # Rounding is flat almost everywhere. A gradient passes through it as if it were not there.
            return result + (values - values.detach())
        return result


class RoundingCache(DynamicCache):  # type: ignore[misc]
    """Rounds keys and values as a quantized cache would. With no `scales` at all, each tensor finds its own.

    It stores neither. The cache is simply where every architecture hands over its keys and values.
    """

    def __init__(self, config: Any, number_format: str, scales: KvScales | None, rounding: Rounding) -> None:
        kinds = getattr(config.get_text_config(), "layer_types", None) or ()
        if not hasattr(DynamicCache, "update_conv_state") and set(kinds) - set(_ATTENTION_LAYERS):
            raise OurLimit.because("with this old a transformers, it cannot round a hybrid model's KV cache.")
        super().__init__(config=config)  # the other layers of a hybrid keep their state here
        self._grid = Grid(number_format)
        self._scales = scales
        self._rounding = rounding

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer: int, *_: Any, **__: Any) -> Any:
        key_scale = None
        value_scale = None
        if self._scales is not None:
            one = keys.new_ones((), dtype=torch.float32)
            key_scale, value_scale = self._scales.get(layer, (one, one))
        return (
            self._rounding(f"layer {layer} keys", keys, self._grid, key_scale),
            self._rounding(f"layer {layer} values", values, self._grid, value_scale),
        )


def simulate(scorer: Scorer, rounding: Rounding, device: torch.device, fused_experts: bool = False) -> Any:
    """The deferred model that a scorer describes, whose layers round their inputs through `rounding`."""
    if scorer.round_to_nearest or scorer.export is None:
        model = as_stored(scorer, scorer.folder, device, fused_experts)
    else:
        model = as_stored(scorer, scorer.export, device, fused_experts)
    require_no_other_rounding(model)

    if not scorer.round_to_nearest:
        for _, linear in quantized_linears(model):
            _prepare_inputs(linear, Preparation.of(linear.weight, device), rounding)
    elif scorer.export:
        _round_like(model, as_stored(scorer, scorer.export, device, fused_experts), rounding)
    elif scorer.quant:
        _round_for_recipe(model, scorer.quant, rounding)
    return model


def as_stored(scorer: Scorer, folder: Path, device: torch.device, fused_experts: bool = False) -> Any:
    """The deferred model of the checkpoint in `folder`, at the scorer's precision. It rounds no inputs."""
    # The reference's configuration wins where the weights fit it, so a wrong one in an export shows.
    config_folder = scorer.folder if _same_dimensions(scorer.folder, folder) else folder
    model = deferred_model(config_folder, open_checkpoint(folder), scorer.dtype, scorer.attention)
    if not fused_experts:
        separate_experts(model)
    place(model, device)
    return model


def _same_dimensions(folder: Path, other_folder: Path) -> bool:
    if folder == other_folder:
        return True
    config = load_config(folder)
    other = load_config(other_folder)
    if config.model_type != other.model_type:
        return False
    text = config.get_text_config()
    other_text = other.get_text_config()
    return all(getattr(text, name, None) == getattr(other_text, name, None) for name in _DIMENSIONS)


def _prepare_inputs(linear: Any, preparation: Preparation, rounding: Rounding) -> None:
    if preparation.grid is None and preparation.smoothing is None:
        return
    name = linear.weight.sources()[0].name.removesuffix(".weight")

    def prepare(module: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        smoothed = preparation.smoothed(inputs[0])
        if preparation.grid is None:
            return smoothed
        return rounding(f"{name} input", smoothed, preparation.grid, preparation.scale)

    linear.register_forward_pre_hook(prepare)


def _round_like(model: Any, export: Any, rounding: Rounding) -> None:
    """Round the original model to the formats that an export of it has, with no calibration."""
    modules = dict(model.named_modules())
    grids: dict[torch.Tensor, Callable[[torch.Tensor], torch.Tensor]] = {}
    matched = 0
    quantized = 0
    for name, module in export.named_modules():
        for key, exported in module.named_parameters(recurse=False):
            source = quantized_source(exported)
            if source is None or source.weight.grid is None:
                continue
            quantized += 1
            original = getattr(modules.get(name), key, None)
            if original is not None and original.shape == exported.shape:
                matched += 1
                grids.setdefault(original, functools.partial(nearest_in, module, source.weight.grid))
    if quantized and not matched:
        raise Unsupported("no quantized matrix has the name and shape of one in the reference")
    for name, linear in quantized_linears(export):
        if name in modules:
            preparation = Preparation.of(linear.weight, torch.device("cpu"))
            _prepare_inputs(modules[name], replace(preparation, smoothing=None, scale=None), rounding)
    _round_weights(model, grids)


def _round_for_recipe(model: Any, quant: Quant, rounding: Rounding) -> None:
    """Round the original model to a recipe's formats with no calibration, where there is no export to follow."""
    weight_grid, input_grid = _GRIDS[quant]
    modules = text_modules(model).items()
    linears: list[Any] = [
        module for name, module in modules if is_linear(module) and not name.endswith(("gate", "router"))
    ]
    if weight_grid.number_format == "int4":
        group = int4_group([matrix_of(linear).shape[1] for linear in linears])
        weight_grid = replace(weight_grid, columns=group or 0)
    for linear in linears:
        _prepare_inputs(linear, Preparation(grid=input_grid), rounding)
    _round_weights(model, {linear.weight: functools.partial(nearest_in, linear, weight_grid) for linear in linears})


def nearest_in(module: nn.Module, grid: Grid, weight: torch.Tensor) -> torch.Tensor:
    """Plain rounding of a weight of this module. GPT-2's Conv1D holds its matrix transposed."""
    if is_linear(module) and not isinstance(module, nn.Linear):
        return grid.nearest(weight.T).T.contiguous()
    return grid.nearest(weight)


def _round_weights(model: Any, roundings: dict[torch.Tensor, Callable[[torch.Tensor], torch.Tensor]]) -> None:
    def change(parameter: torch.Tensor) -> torch.Tensor:
        if parameter in roundings and isinstance(parameter, Deferred):
            return parameter.then(roundings[parameter])
        return parameter

    change_parameters(model, change)
