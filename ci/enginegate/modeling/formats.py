"""Number formats of 8 bits and fewer."""

from collections.abc import Sequence

import torch

from enginegate.modeling import INT4_GROUPS

FP8 = torch.float8_e4m3fn
LARGEST = {"fp8": 448.0, "int8": 127.0, "int4": 7.0, "nvfp4": 6 * 448.0}
"""In units of the scale. NVFP4 reaches 6 times a second scale, in FP8, that each block has."""
NVFP4_BLOCK = 16
_FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FP8_VALUES = torch.arange(256, dtype=torch.uint8).view(FP8).float()


def widened(codes: torch.Tensor) -> torch.Tensor:
    """The codes' values in float32. On a CPU, looking FP8 up is several times quicker than torch's conversion."""
    if codes.dtype != FP8 or codes.is_cuda:
        return codes.float()
    return _FP8_VALUES.index_select(0, codes.view(torch.uint8).flatten().int()).view(codes.shape)


def to_codes(values: torch.Tensor, scale: torch.Tensor, number_format: str) -> torch.Tensor:
    scaled, largest = values.float() / scale, LARGEST[number_format]
    if number_format == "fp8":
        return scaled.clamp(-largest, largest).to(FP8)
    return scaled.round().clamp(-largest - 1, largest).to(torch.int8)


def rounded(values: torch.Tensor, scale: torch.Tensor, number_format: str) -> torch.Tensor:
    """The values after a round trip through the format."""
    if number_format == "nvfp4":
        return _rounded_nvfp4(values.float() / scale).mul_(scale).to(values.dtype)
    return (widened(to_codes(values, scale, number_format)) * scale).to(values.dtype)


def nearest(groups: torch.Tensor, number_format: str) -> torch.Tensor:
    """Plain rounding, with each row scaled by its own largest value."""
    return rounded(groups, full_range_scale(groups.abs().amax(dim=1, keepdim=True), number_format), number_format)


def _rounded_nvfp4(scaled: torch.Tensor) -> torch.Tensor:
    blocks = scaled.reshape(-1, NVFP4_BLOCK)
    scales = rounded(blocks.abs().amax(dim=1, keepdim=True) / _FP4_VALUES[-1], torch.ones(()), "fp8")
    values = (blocks / scales.clamp_min(1e-12)).clamp(-_FP4_VALUES[-1], _FP4_VALUES[-1])
    step = torch.where(values.abs() < 2, 0.5, torch.where(values.abs() < 4, 1.0, 2.0))
    return ((values / step).round() * step * scales).view(scaled.shape)


def int4_group(widths: Sequence[int]) -> int | None:
    return next((size for size in INT4_GROUPS if all(width % size == 0 for width in widths)), None)


def full_range_scale(largest_value: torch.Tensor, number_format: str) -> torch.Tensor:
    return largest_value.float().clamp_min(1e-12) / LARGEST[number_format]


def unpack_int4(packed: torch.Tensor) -> torch.Tensor:
    """ModelOpt keeps row 2i in a byte's low half and row 2i + 1 in its high half."""
    signed = packed.view(torch.int8)
    return torch.stack(((signed << 4) >> 4, signed >> 4), dim=1).flatten(0, 1)


def unpack_fp4(packed: torch.Tensor) -> torch.Tensor:
    """ModelOpt keeps column 2i in a byte's low half and column 2i + 1 in its high half, each with its sign on top."""
    values = torch.tensor([*_FP4_VALUES, *(-value for value in _FP4_VALUES)], device=packed.device)
    return values[torch.stack((packed & 15, packed >> 4), dim=-1).flatten(1).int()]
