"""Number formats of 8 bits and fewer: how values are rounded to them, and how their codes are packed."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from enginegate.modeling import INT4_GROUPS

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
