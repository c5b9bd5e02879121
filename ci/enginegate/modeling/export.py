"""Number formats of 8 bits and fewer, and the checkpoints in which ModelOpt exports them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from enginegate.artifacts.model_files import exported_formats, layer_of
from enginegate.modeling import INT4_GROUPS
from enginegate.modeling.loading import load_config, load_model
from enginegate.plan.settings import Attention, Dtype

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


_FORMATS = {FP8: "fp8", torch.int8: "int8", torch.uint8: "int4"}
_UNPACK = {"int4": unpack_int4, "nvfp4": unpack_fp4}


@dataclass(frozen=True)
class QuantizedMatrix:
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
        return "nvfp4" if self.scale.dtype == FP8 else _FORMATS[self.codes.dtype]

    @property
    def input_format(self) -> str:
        return "fp8" if self.number_format == "int4" else self.number_format

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.codes.shape
        return rows * (2 if self.number_format == "int4" else 1), columns * (2 if self.number_format == "nvfp4" else 1)

    def to(self, device: torch.device) -> "QuantizedMatrix":
        return replace(self, **{name: held.to(device) for name, held in vars(self).items() if held is not None})

    def dequantized(self) -> torch.Tensor:
        unpack = _UNPACK.get(self.number_format)
        codes = unpack(self.codes) if unpack else self.codes
        weight = self._grouped(widened(codes)).mul_(self.scale.float().reshape(-1, 1)).view(self.shape)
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
        if self.scale.numel() == 1:
            return weight.reshape(1, -1)
        per_row = self.scale.numel() // self.shape[0]
        return weight.reshape(-1, weight.shape[1] if per_row == 1 else self.shape[1] // per_row)


class Export:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.others: dict[str, torch.Tensor] = {}
        for file in sorted(folder.glob("*.safetensors")):
            self.others |= load_file(file)
        names = [key.removesuffix(".weight_scale") for key in self.others if key.endswith(".weight_scale")]
        self.matrices = {
            name: QuantizedMatrix(
                self.others.pop(f"{name}.weight"),
                self.others.pop(f"{name}.weight_scale"),
                self.others.pop(f"{name}.input_scale", None),
                self.others.pop(f"{name}.pre_quant_scale", None),
                self.others.pop(f"{name}.weight_scale_2", None),
            )
            for name in names
        }
        self.kv_scales: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        for key in [key for key in self.others if key.endswith(".k_proj.k_scale")]:
            value_key = key.replace("k_proj.k_scale", "v_proj.v_scale")
            self.kv_scales[layer_of(key) or 0] = (self.others.pop(key), self.others.pop(value_key))
        if exported_formats(folder)[1] and not self.kv_scales:
            # An FP8 cache with no stored scales means 1.0, as in TensorRT-LLM.
            one = torch.ones(())
            self.kv_scales = dict.fromkeys(range(load_config(folder).num_hidden_layers), (one, one))

    def skeleton(self, config_folder: Path, dtype: Dtype, attention: Attention, **options: Any) -> Any:
        """The model with zeros where the quantized matrices go, ready for `replace_linears`."""
        zero = torch.zeros((), dtype=getattr(torch, dtype))
        weights = self.others | {f"{name}.weight": zero.expand(matrix.shape) for name, matrix in self.matrices.items()}
        if load_config(config_folder).model_type == "gpt2":
            # ModelOpt exports GPT-2's Conv1D layers as linear ones, whether or not it quantized them.
            weights = {name: w.T if w.ndim == 2 and layer_of(name) is not None else w for name, w in weights.items()}
        return load_model(config_folder, dtype, attention, weights=weights, **options)
