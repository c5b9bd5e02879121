"""A linear layer that keeps an exported matrix in its low-precision format."""

from collections import Counter

import torch
from torch import nn
from torch.nn import functional

from enginegate.modeling import export
from enginegate.modeling.export import QuantizedMatrix

_INT8_MIN_ROWS = 32
"""Rows are padded to a multiple of this, because torch._int_mm refuses 16 or fewer."""
_KERNEL_ALIGNMENT = 16
"""The GPU's FP8 and INT8 kernels get only matrices whose sides are multiples of this. The rest are emulated."""


class QuantizedLinear(nn.Linear):
    """Multiplies by a quantized matrix, and counts in `kernels` which kernel did so.

    It is an nn.Linear with an empty weight, because that is what peft knows how to wrap.
    """

    codes: torch.Tensor
    scale: torch.Tensor
    input_scale: torch.Tensor | None
    smoothing: torch.Tensor | None

    def __init__(
        self,
        matrix: QuantizedMatrix,
        like: torch.Tensor,
        bias: torch.Tensor | None,
        weights_only: bool,
        kernels: Counter[str],
    ) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = matrix.shape
        self.number_format = matrix.number_format
        self._kernels = kernels
        self.weight = nn.Parameter(like.new_empty(0, 0), requires_grad=False)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias, requires_grad=False))
        self.register_buffer("codes", matrix.codes.clone())
        self.register_buffer("scale", matrix.scale.float())
        self.register_buffer("input_scale", None if weights_only else matrix.input_scale)
        self.register_buffer("smoothing", matrix.smoothing)
        self.to(like.device)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if self.smoothing is not None:
            inputs = inputs * self.smoothing.to(inputs.dtype)
        if self.input_scale is None:
            weight = QuantizedMatrix(self.codes, self.scale, None, None).dequantized()
            return functional.linear(inputs, weight.to(inputs.dtype), self.bias)
        codes = export.to_codes(inputs.reshape(-1, self.in_features), self.input_scale, self.number_format)
        product = self._multiply(codes, self.input_scale.float())
        if self.bias is not None:
            product += self.bias
        return product.to(inputs.dtype).view(*inputs.shape[:-1], self.out_features)

    def _multiply(self, codes: torch.Tensor, input_scale: torch.Tensor) -> torch.Tensor:
        aligned = self.in_features % _KERNEL_ALIGNMENT == 0 and self.out_features % _KERNEL_ALIGNMENT == 0
        has_kernel = codes.is_cuda and aligned
        if has_kernel and self.number_format == "fp8":
            self._kernels["fp8"] += 1
            return torch._scaled_mm(codes, self.codes.T, input_scale, self.scale, out_dtype=torch.float32)
        if has_kernel:
            self._kernels["int8"] += 1
            missing_rows = -len(codes) % _INT8_MIN_ROWS
            padded = functional.pad(codes, (0, 0, 0, missing_rows))
            return torch._int_mm(padded, self.codes.T)[: len(codes)] * (input_scale * self.scale)
        self._kernels[f"emulated {self.number_format}"] += 1
        return export.widened(codes) @ export.widened(self.codes).T * (input_scale * self.scale)
