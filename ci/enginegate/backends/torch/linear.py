"""A linear layer that keeps an exported matrix in its low-precision format."""

from collections import Counter

import torch
from torch import nn
from torch.nn import functional

from enginegate.modeling import export
from enginegate.modeling.export import QuantizedMatrix

_INT8_MIN_ROWS = 32  # torch._int_mm refuses 16 rows or fewer


class QuantizedLinear(nn.Linear):
    """It is an nn.Linear with an empty weight, because that is what peft knows how to wrap."""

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
        self.number_format, self._kernels = matrix.number_format, kernels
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
        aligned = codes.is_cuda and self.in_features % 16 == 0 and self.out_features % 16 == 0
        if aligned and self.number_format == "fp8":
            self._kernels["fp8"] += 1
            return torch._scaled_mm(codes, self.codes.T, input_scale, self.scale, out_dtype=torch.float32)
        if aligned:
            self._kernels["int8"] += 1
            padded = functional.pad(codes, (0, 0, 0, -len(codes) % _INT8_MIN_ROWS))
            return torch._int_mm(padded, self.codes.T)[: len(codes)] * (input_scale * self.scale)
        self._kernels[f"emulated {self.number_format}"] += 1
        return export.widened(codes) @ export.widened(self.codes).T * (input_scale * self.scale)
