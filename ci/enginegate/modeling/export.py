"""Reads a checkpoint that ModelOpt exported."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from enginegate.modeling import formats
from enginegate.modeling.loading import load_config, load_model
from enginegate.models.folder import exported_formats, layer_of
from enginegate.plan.settings import Attention, Dtype

_FORMATS = {formats.FP8: "fp8", torch.int8: "int8", torch.uint8: "int4"}
_UNPACK = {"int4": formats.unpack_int4, "nvfp4": formats.unpack_fp4}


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
        return "nvfp4" if self.scale.dtype == formats.FP8 else _FORMATS[self.codes.dtype]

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
        weight = self._grouped(formats.widened(codes)).mul_(self.scale.float().reshape(-1, 1)).view(self.shape)
        if self.second_scale is None:
            return weight
        if self.number_format == "nvfp4":
            return weight.mul_(self.second_scale)
        return formats.rounded(weight, self.second_scale, "fp8")

    def nearest(self, weight: torch.Tensor) -> torch.Tensor:
        """`weight` in this matrix's format and grouping, by plain rounding."""
        groups = weight.float().reshape(1, -1) if self.number_format == "nvfp4" else self._grouped(weight.float())
        return formats.nearest(groups, self.number_format).view(weight.shape)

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
