"""Reads the checkpoints that ModelOpt exports."""

import functools
import math
from pathlib import Path

import torch

from enginegate.artifacts.model_files import layer_of, read_json
from enginegate.modeling.export import FP8, NVFP4_BLOCK, Grid, KvScales, rounded, unpack_fp4, unpack_int4, widened
from enginegate.modeling.weights.stored import Checkpoint, Inputs, Part, Tensors, Weight, stored_parts, unquantized


def read(folder: Path) -> Checkpoint:
    parts = stored_parts(folder)
    # ModelOpt exports GPT-2's Conv1D layers as linear ones, whether or not it quantized them.
    transposed = read_json(folder / "config.json").get("model_type") == "gpt2"
    names = [key.removesuffix(".weight_scale") for key in parts if key.endswith(".weight_scale")]
    matrices = {f"{name}.weight": _take_matrix(parts, name, transposed) for name in names}
    kv_scales = _take_kv_scales(parts)
    others = unquantized(parts)
    for name, part in parts.items():
        if transposed and len(part.shape) == 2 and layer_of(name) is not None:
            others[name] = Weight(
                shape=part.shape[::-1], parts={"values": part}, decode=lambda one: one["values"].T, dtype=part.dtype
            )
    awq = any(matrix.grid and matrix.grid.number_format == "int4" for matrix in matrices.values())
    return Checkpoint(weights=others | matrices, kv_scales=kv_scales, rescales="columns" if awq else "nothing")


def _take_matrix(parts: dict[str, Part], name: str, transposed: bool) -> Weight:
    own = {"codes": parts.pop(f"{name}.weight"), "scale": parts.pop(f"{name}.weight_scale")}
    if second := parts.pop(f"{name}.weight_scale_2", None):
        own["second_scale"] = second
    rows, columns = own["codes"].shape
    scales = math.prod(own["scale"].shape)
    if own["scale"].dtype == FP8:
        columns *= 2
        grid = Grid("nvfp4", 1, NVFP4_BLOCK)
    elif own["codes"].dtype == torch.uint8:
        rows *= 2
        grid = Grid("int4", 1, columns * rows // scales)
    else:
        grid = Grid("fp8" if own["codes"].dtype == FP8 else "int8", 1 if scales > 1 else 0)
    inputs = None
    if input_scale := parts.pop(f"{name}.input_scale", None):
        inputs = Inputs(Grid("fp8" if grid.number_format == "int4" else grid.number_format), input_scale)
    return Weight(
        shape=(columns, rows) if transposed else (rows, columns),
        parts=own,
        decode=functools.partial(_decode, grid.number_format, transposed),
        grid=grid,
        inputs=inputs,
        smoothing=parts.pop(f"{name}.pre_quant_scale", None),
        # In NVFP4, a block of tiny weights may have a scale that rounds to zero.
        positive=tuple(key for key, part in own.items() if key != "codes" and part.dtype != FP8),
        is_product=grid.number_format in ("fp8", "int8"),
    )


def _decode(number_format: str, transposed: bool, parts: Tensors) -> torch.Tensor:
    codes = parts["codes"]
    if number_format == "int4":
        codes = unpack_int4(codes)
    elif number_format == "nvfp4":
        codes = unpack_fp4(codes)
    elif number_format == "fp8":
        codes = widened(codes)
    scales = parts["scale"].float().reshape(-1, 1)
    weight = (codes.reshape(len(scales), -1) * scales).view(codes.shape)
    if number_format == "nvfp4":
        weight *= parts["second_scale"]
    elif "second_scale" in parts:
        weight = rounded(weight, parts["second_scale"], "fp8")  # W4A8's kernel takes the weights in FP8
    return weight.T if transposed else weight


def _take_kv_scales(parts: dict[str, Part]) -> KvScales:
    scales: KvScales = {}
    for key_name in [name for name in parts if name.endswith(".k_proj.k_scale")]:
        value_name = key_name.replace("k_proj.k_scale", "v_proj.v_scale")
        scales[layer_of(key_name) or 0] = (parts.pop(key_name).read(), parts.pop(value_name).read())
    return scales
