"""Linear layers that keep a checkpoint's matrices in their low-precision format."""

from collections import Counter
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from enginegate.modeling import export
from enginegate.modeling.deferred import Deferred, widen
from enginegate.modeling.linears import Preparation, quantized_linears, require_no_other_rounding
from enginegate.modeling.routed import separate_experts
from enginegate.modeling.weights.stored import Part

_INT8_MIN_ROWS = 32
"""Rows are padded to a multiple of this, because torch._int_mm refuses 16 or fewer."""
_KERNEL_ALIGNMENT = 16
"""The GPU's FP8 and INT8 kernels get only matrices whose sides are multiples of this. The rest are emulated."""


def use_quantized_linears(model: Any, device: torch.device, weights_only: bool, kernels: Counter[str]) -> None:
    """Read a model's deferred weights: those of linear layers as they are stored, and any others widened."""
    separate_experts(model)
    require_no_other_rounding(model)
    held: dict[Part, torch.Tensor] = {}
    for name, linear in quantized_linears(model):
        if name.endswith(".dt_proj"):
            continue  # Mamba and Jamba multiply by its weight themselves
        held |= {part: part.read().to(device) for part in linear.weight.parts() if part not in held}
        model.set_submodule(name, QuantizedLinear(linear, held, device, weights_only, kernels))
    widen(model)
    model.to(device).eval()


class QuantizedLinear(nn.Linear):
    """Multiplies by a quantized matrix, and counts in `kernels` which kernel did so.

    FP8 and INT8 matrices with one calibrated scale for their inputs have kernels on a GPU. Any other is widened for
    each product. It is an nn.Linear with an empty weight, because that is what peft knows how to wrap.
    """

    def __init__(
        self,
        linear: Any,
        held: dict[Part, torch.Tensor],
        device: torch.device,
        weights_only: bool,
        kernels: Counter[str],
    ) -> None:
        nn.Module.__init__(self)
        matrix: Any = linear.weight if isinstance(linear, nn.Linear) else linear.weight.t()  # GPT-2's Conv1D
        self.out_features, self.in_features = matrix.shape
        self._kernels = kernels
        self._matrix = Deferred(matrix.origin, matrix, device)
        self._held = {part: held[part] for part in matrix.parts()}
        preparation = Preparation.of(matrix, device)
        self._preparation = Preparation(preparation.smoothing) if weights_only else preparation
        self.weight = nn.Parameter(torch.empty(0, 0, dtype=matrix.dtype, device=device), requires_grad=False)
        self.register_parameter("bias", linear.bias)
        for number, source in enumerate(matrix.sources()):
            if "codes" in source.weight.parts:  # what the rank's report measures
                self.register_buffer(f"codes{number or ''}", held[source.weight.parts["codes"]])
        self._product = self._codes_and_scale()

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        preparation = self._preparation
        inputs = preparation.smoothed(inputs)
        if self._product:
            return self._multiply_codes(inputs, *self._product)
        if preparation.grid:
            number_format = preparation.grid.number_format
            self._kernels[f"emulated scaled {number_format}"] += 1
            if preparation.scale is None:
                inputs = preparation.grid.nearest(inputs)
            else:
                inputs = export.rounded(inputs, preparation.scale, number_format)
        return functional.linear(inputs, self._matrix.value(self._held).to(inputs.dtype), self.bias)

    def _codes_and_scale(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        """What a kernel would take, if the weights and their inputs are in a form that one does."""
        source = self._matrix.sole_source()
        preparation = self._preparation
        if source is None or not source.weight.is_product or preparation.grid is None or preparation.scale is None:
            return None
        assert source.weight.grid is not None
        number_format = source.weight.grid.number_format
        codes = self._held[source.weight.parts["codes"]]
        scale = self._held[source.weight.parts["scale"]].float().squeeze()
        scales_fit = scale.ndim == 0 or (number_format == "int8" and scale.shape == (self.out_features,))
        same_layout = codes.shape == (self.out_features, self.in_features)
        same_format = preparation.grid.number_format == number_format
        return (codes, scale) if scales_fit and same_layout and same_format else None

    def _multiply_codes(self, inputs: torch.Tensor, weights: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        input_scale = self._preparation.scale
        assert input_scale is not None
        number_format = "fp8" if weights.dtype == export.FP8 else "int8"
        codes = export.to_codes(inputs.reshape(-1, self.in_features), input_scale, number_format)
        aligned = self.in_features % _KERNEL_ALIGNMENT == 0 and self.out_features % _KERNEL_ALIGNMENT == 0
        has_kernel = codes.is_cuda and aligned
        self._kernels[number_format if has_kernel else f"emulated {number_format}"] += 1
        if has_kernel and number_format == "fp8":
            product = torch._scaled_mm(codes, weights.T, input_scale, scale, out_dtype=torch.float32)
        elif has_kernel:
            missing_rows = -len(codes) % _INT8_MIN_ROWS
            padded = functional.pad(codes, (0, 0, 0, missing_rows))
            product = torch._int_mm(padded, weights.T)[: len(codes)] * (input_scale * scale)
        else:
            product = export.widened(codes) @ export.widened(weights).T * (input_scale * scale)
        if self.bias is not None:
            product += self.bias
        return product.to(inputs.dtype).view(*inputs.shape[:-1], self.out_features)
