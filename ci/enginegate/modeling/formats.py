"""Number formats of 8 bits and fewer."""

import torch

FP8 = torch.float8_e4m3fn
LARGEST = {"fp8": 448.0, "int8": 127.0, "int4": 7.0}


def to_codes(values: torch.Tensor, scale: torch.Tensor, number_format: str) -> torch.Tensor:
    scaled, largest = values.float() / scale, LARGEST[number_format]
    if number_format == "fp8":
        return scaled.clamp(-largest, largest).to(FP8)
    return scaled.round().clamp(-largest - 1, largest).to(torch.int8)


def rounded(values: torch.Tensor, scale: torch.Tensor, number_format: str) -> torch.Tensor:
    """The values after a round trip through the format."""
    return (to_codes(values, scale, number_format).float() * scale).to(values.dtype)


def full_range_scale(largest_value: torch.Tensor, number_format: str) -> torch.Tensor:
    return largest_value.float().clamp_min(1e-12) / LARGEST[number_format]


def unpack_int4(packed: torch.Tensor) -> torch.Tensor:
    """ModelOpt keeps row 2i in a byte's low half and row 2i + 1 in its high half."""
    signed = packed.view(torch.int8)
    return torch.stack(((signed << 4) >> 4, signed >> 4), dim=1).flatten(0, 1)
