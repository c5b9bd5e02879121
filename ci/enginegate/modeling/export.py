"""Number formats of 8 bits and fewer, and the checkpoints in which ModelOpt exports them."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from enginegate.artifacts.formats import shipped_formats
from enginegate.artifacts.model_files import layer_of
from enginegate.launch.blame import OurLimit
from enginegate.modeling import INT4_GROUPS
from enginegate.modeling.loading import load_config, load_model
from enginegate.plan.settings import Attention, Dtype

FP8 = torch.float8_e4m3fn
LARGEST = {
    **{f"int{bits}": 2.0 ** (bits - 1) - 1 for bits in range(2, 9)},
    "fp8": 448.0,
    "mxfp8": 448.0,
    "mxfp4": 6.0,
    "nvfp4": 6 * 448.0,
}
"""In units of the scale. NVFP4 reaches 6 times a second scale, in FP8, that each block has."""
NVFP4_BLOCK = 16
_FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FP8_VALUES = torch.arange(256, dtype=torch.uint8).view(FP8).float()
_FORMAT_OF_CODES = {FP8: "fp8", torch.int8: "int8", torch.uint8: "int4"}
_LEAST_DIVISOR = 1e-12
"""Keeps values that are all zero from being divided by a scale of zero."""

KvScales = dict[int, tuple[torch.Tensor, torch.Tensor]]
"""For each layer, the scale of its keys and of its values in an FP8 cache."""


@dataclass(frozen=True)
class Grid:
    """A number format, and the block of a matrix whose values share a scale. A side of 0 is the matrix's own."""

    number_format: str
    """A key of `LARGEST`."""
    rows: int = 0
    columns: int = 0

    def nearest(self, values: torch.Tensor) -> torch.Tensor:
        """Plain rounding, with each block scaled by its own largest value. All but the last dimension are rows."""
        matrix = values.float().reshape(-1, values.shape[-1])
        height, width = matrix.shape
        if self.number_format == "nvfp4":  # its own blocks lie within one scale for the whole matrix
            scale = full_range_scale(matrix.abs().amax(), "nvfp4")
            return rounded(matrix, scale, "nvfp4").view(values.shape).to(values.dtype)
        rows = self.rows or height
        columns = self.columns or width
        padded = torch.nn.functional.pad(matrix, (0, -width % columns, 0, -height % rows))
        blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        scales = full_range_scale(blocks.abs().amax(dim=(1, 3), keepdim=True), self.number_format)
        if self.number_format.startswith("mx"):
            scales = scales.log2().ceil().exp2()
        result = rounded(blocks, scales, self.number_format).view(padded.shape)[:height, :width]
        return result.reshape(values.shape).to(values.dtype)


def widened(codes: torch.Tensor) -> torch.Tensor:
    """The codes' values in float32. On a CPU, looking FP8 up is several times quicker than torch's conversion."""
    if codes.dtype != FP8 or codes.is_cuda:
        return codes.float()
    return _FP8_VALUES.index_select(0, codes.view(torch.uint8).flatten().int()).view(codes.shape)


def to_codes(values: torch.Tensor, scale: torch.Tensor, number_format: str) -> torch.Tensor:
    """The values as FP8 or as integers, in units of the scale. Those beyond the format's range are clipped."""
    scaled = values.float() / scale
    largest = LARGEST[number_format]
    if number_format in ("fp8", "mxfp8"):
        return scaled.clamp(-largest, largest).to(FP8)
    return scaled.round().clamp(-largest - 1, largest).to(torch.int8)


def rounded(values: torch.Tensor, scale: torch.Tensor, number_format: str) -> torch.Tensor:
    """The values after a round trip through the format."""
    if number_format == "nvfp4":
        return _rounded_nvfp4(values.float() / scale).mul_(scale).to(values.dtype)
    if number_format == "mxfp4":
        return _rounded_fp4(values.float() / scale).mul_(scale).to(values.dtype)
    return (widened(to_codes(values, scale, number_format)) * scale).to(values.dtype)


def nearest(groups: torch.Tensor, number_format: str) -> torch.Tensor:
    """Plain rounding, with each row scaled by its own largest value."""
    scales = full_range_scale(groups.abs().amax(dim=1, keepdim=True), number_format)
    return rounded(groups, scales, number_format)


def _rounded_nvfp4(scaled: torch.Tensor) -> torch.Tensor:
    largest = _FP4_VALUES[-1]
    blocks = scaled.reshape(-1, NVFP4_BLOCK)
    scales = rounded(blocks.abs().amax(dim=1, keepdim=True) / largest, torch.ones(()), "fp8")
    return (_rounded_fp4(blocks / scales.clamp_min(_LEAST_DIVISOR)) * scales).view(scaled.shape)


def _rounded_fp4(scaled: torch.Tensor) -> torch.Tensor:
    values = scaled.clamp(-_FP4_VALUES[-1], _FP4_VALUES[-1])
    # FP4's values are 0.5 apart up to 2, then 1 apart up to 4, then 2 apart.
    wide_step = torch.where(values.abs() < 4, 1.0, 2.0)
    step = torch.where(values.abs() < 2, 0.5, wide_step)
    return (values / step).round() * step


def int4_group(widths: Sequence[int]) -> int | None:
    """The largest size of group that divides all these widths, if any does."""
    for size in INT4_GROUPS:
        if all(width % size == 0 for width in widths):
            return size
    return None


def full_range_scale(largest_value: torch.Tensor, number_format: str) -> torch.Tensor:
    """The scale at which this value becomes the format's largest."""
    return largest_value.float().clamp_min(_LEAST_DIVISOR) / LARGEST[number_format]


def unit_kv_scales(layers: Iterable[int]) -> KvScales:
    """Scales of 1.0 for these layers."""
    one = torch.ones(())
    return dict.fromkeys(layers, (one, one))


def unpack_int4(packed: torch.Tensor) -> torch.Tensor:
    """ModelOpt keeps row 2i in a byte's low half and row 2i + 1 in its high half."""
    signed = packed.view(torch.int8)
    low = (signed << 4) >> 4
    high = signed >> 4
    return torch.stack((low, high), dim=1).flatten(0, 1)


def unpack_fp4(packed: torch.Tensor) -> torch.Tensor:
    """ModelOpt keeps column 2i in a byte's low half and column 2i + 1 in its high half, each with its sign on top."""
    return _fp4_pairs(packed.device)[packed.int()].flatten(1)


@functools.cache
def _fp4_pairs(device: torch.device) -> torch.Tensor:
    """The two values of each byte. The table is kept, since copying it to a GPU waits for the work queued there."""
    values = [*_FP4_VALUES, *(-value for value in _FP4_VALUES)]
    return torch.tensor([(low, high) for high in values for low in values], device=device)


@dataclass(frozen=True)
class QuantizedMatrix:
    """One linear layer's weights as an export stores them, with the scales that give their values."""

    codes: torch.Tensor
    scale: torch.Tensor
    """One for the matrix, for each row, or for each group within a row."""
    input_scale: torch.Tensor | None
    smoothing: torch.Tensor | None
    """SmoothQuant's or AWQ's factor for each input channel."""
    second_scale: torch.Tensor | None = None
    """One for the matrix: in NVFP4 that of the groups' scales, and in W4A8 that of the FP8 that the kernel takes."""

    @property
    def number_format(self) -> str:
        return "nvfp4" if self.scale.dtype == FP8 else _FORMAT_OF_CODES[self.codes.dtype]

    @property
    def input_format(self) -> str:
        return "fp8" if self.number_format == "int4" else self.number_format

    @property
    def shape(self) -> tuple[int, int]:
        """Of the weights, which the 4-bit formats pack two to a byte."""
        rows, columns = self.codes.shape
        if self.number_format == "int4":
            return 2 * rows, columns
        if self.number_format == "nvfp4":
            return rows, 2 * columns
        return rows, columns

    def to(self, device: torch.device) -> "QuantizedMatrix":
        moved = {name: tensor.to(device) for name, tensor in vars(self).items() if tensor is not None}
        return replace(self, **moved)

    def dequantized(self) -> torch.Tensor:
        """The weights in float32."""
        codes = self.codes
        if self.number_format == "int4":
            codes = unpack_int4(codes)
        elif self.number_format == "nvfp4":
            codes = unpack_fp4(codes)
        scales = self.scale.float().reshape(-1, 1)
        weight = self._grouped(widened(codes)).mul_(scales).view(self.shape)
        if self.second_scale is None:
            return weight
        if self.number_format == "nvfp4":
            return weight.mul_(self.second_scale)
        return rounded(weight, self.second_scale, "fp8")

    def nearest(self, weight: torch.Tensor) -> torch.Tensor:
        """`weight` in this matrix's format and grouping, by plain rounding."""
        groups = weight.float().reshape(1, -1) if self.number_format == "nvfp4" else self._grouped(weight.float())
        return nearest(groups, self.number_format).view(weight.shape)

    def _grouped(self, weight: torch.Tensor) -> torch.Tensor:
        """The weights with one row for each scale."""
        if self.scale.numel() == 1:
            return weight.reshape(1, -1)
        rows, columns = self.shape
        scales_per_row = self.scale.numel() // rows
        group = weight.shape[1] if scales_per_row == 1 else columns // scales_per_row
        return weight.reshape(-1, group)


class Export:
    """A quantized checkpoint, read into its `matrices`, its `kv_scales`, and the `others` that are not quantized."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.others: dict[str, torch.Tensor] = {}
        for file in sorted(folder.glob("*.safetensors")):
            self.others |= load_file(file)
        names = [key.removesuffix(".weight_scale") for key in self.others if key.endswith(".weight_scale")]
        self.matrices = {name: self._take_matrix(name) for name in names}
        self.kv_scales = self._take_kv_scales()
        for name, tensor in self.others.items():
            # Loaded as they are, codes would be taken for weights, and the engine would get the blame.
            if "weight_scale" in name or (tensor.dtype in _FORMAT_OF_CODES and tensor.ndim > 1):
                raise OurLimit.because(f"it cannot read the quantized tensor {name} of {folder}.")

    def skeleton(self, config_folder: Path, dtype: Dtype, attention: Attention, **options: Any) -> Any:
        """The model with zeros where the quantized matrices go, ready for `replace_linears`."""
        zero = torch.zeros((), dtype=getattr(torch, dtype))
        weights = self.others | {f"{name}.weight": zero.expand(matrix.shape) for name, matrix in self.matrices.items()}
        if load_config(config_folder).model_type == "gpt2":
            # ModelOpt exports GPT-2's Conv1D layers as linear ones, whether or not it quantized them.
            for name, weight in weights.items():
                if weight.ndim == 2 and layer_of(name) is not None:
                    weights[name] = weight.T
        return load_model(config_folder, dtype, attention, weights=weights, **options)

    def _take_matrix(self, name: str) -> QuantizedMatrix:
        return QuantizedMatrix(
            codes=self.others.pop(f"{name}.weight"),
            scale=self.others.pop(f"{name}.weight_scale"),
            input_scale=self.others.pop(f"{name}.input_scale", None),
            smoothing=self.others.pop(f"{name}.pre_quant_scale", None),
            second_scale=self.others.pop(f"{name}.weight_scale_2", None),
        )

    def _take_kv_scales(self) -> KvScales:
        scales: KvScales = {}
        for key_name in [name for name in self.others if name.endswith(".k_proj.k_scale")]:
            value_name = key_name.replace("k_proj.k_scale", "v_proj.v_scale")
            scales[layer_of(key_name) or 0] = (self.others.pop(key_name), self.others.pop(value_name))
        _, kv_cache = shipped_formats(self.folder)
        if kv_cache and not scales:
            # An FP8 cache with no stored scales means 1.0, as in TensorRT-LLM.
            return unit_kv_scales(range(load_config(self.folder).num_hidden_layers))
        return scales
