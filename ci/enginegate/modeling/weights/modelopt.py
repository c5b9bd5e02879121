"""Reads the checkpoints that ModelOpt exports.

ModelOpt's own tensor classes decode block FP8, MXFP8 and MXFP4. The formats that `--quant` builds are decoded here,
since judging them has never needed ModelOpt, and since it has no reader for the INT4 that it exports.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch

from enginegate.artifacts.formats import ModelOptFormat
from enginegate.modeling.export import FP8, Grid, rounded, unpack_fp4, unpack_int4
from enginegate.modeling.weights import reading
from enginegate.modeling.weights.reading import Parts
from enginegate.modeling.weights.stored import Checkpoint, Inputs, Stack, Tensors, Weight, stored_parts

Decode = Callable[[Tensors], torch.Tensor]

_MX_BLOCK = 32
_SCALE = re.compile(r"(?P<module>.+)(?P<joint>[._])weight_scale(_inv)?")
"""A stack of experts is a parameter and no module, so an underscore joins its name to those of its scales."""


@dataclass(frozen=True)
class _Algorithm:
    storage: str
    """What `_storage` says of its tensors."""
    inputs: Grid | None = None
    calibrated: bool = False
    """Its activations have a stored scale."""


_ALGORITHMS = {
    "FP8": _Algorithm("fp8", Grid("fp8"), calibrated=True),
    "FP8_PER_CHANNEL_PER_TOKEN": _Algorithm("fp8", Grid("fp8", 1)),
    "FP8_PB_WO": _Algorithm("block fp8", Grid("fp8", 1, 128)),
    "FP8_BLOCK_SCALES": _Algorithm("block fp8", Grid("fp8", 1, 128)),
    "MXFP8": _Algorithm("mxfp8", Grid("mxfp8", 1, _MX_BLOCK)),
    "W8A16": _Algorithm("int8"),
    "W8A8_SQ_PER_CHANNEL": _Algorithm("int8", Grid("int8"), calibrated=True),
    "W4A16_AWQ": _Algorithm("int4"),
    "W4A8_AWQ": _Algorithm("int4", Grid("fp8"), calibrated=True),
    "NVFP4": _Algorithm("nvfp4", Grid("nvfp4"), calibrated=True),
    "NVFP4_AWQ": _Algorithm("nvfp4", Grid("nvfp4"), calibrated=True),
    "W4A8_NVFP4_FP8": _Algorithm("nvfp4", Grid("fp8"), calibrated=True),
    "W4A16_NVFP4": _Algorithm("nvfp4"),
    "MXFP4": _Algorithm("mxfp4", Grid("mxfp4", 1, _MX_BLOCK)),
    "W4A16_MXFP4": _Algorithm("mxfp4"),
    "W4A8_MXFP4_FP8": _Algorithm("mxfp4", Grid("fp8"), calibrated=True),
    "W4A8_MXFP4_MXFP8": _Algorithm("mxfp4", Grid("mxfp8", 1, _MX_BLOCK)),
}
_TENSOR_CLASSES = {
    "block fp8": ("fp8_tensor", "FP8QTensor"),
    "mxfp8": ("mxfp8_tensor", "MXFP8QTensor"),
    "mxfp4": ("mxfp4_tensor", "MXFP4QTensor"),
}


def read(folder: Path, declared: ModelOptFormat) -> Checkpoint:
    parts = stored_parts(folder)
    kv_scales = reading.take_kv_scales(parts)
    layers = {_within_model(name): algorithm for name, algorithm in declared.algorithms.items()}
    algorithms = set(declared.algorithms.values())
    matrices: dict[str, Weight | Stack] = {}
    for match in filter(None, map(_SCALE.fullmatch, list(parts))):
        module = match["module"]
        name = f"{module}.weight" if match["joint"] == "." else module
        own = reading.take(parts, "", codes=name, scale=match[0])
        own |= reading.take(
            parts,
            module + match["joint"],
            second_scale="weight_scale_2",
            input_scale="input_scale",
            smoothing="pre_quant_scale",
        )
        reading.require(name, own, "codes")
        algorithm = _algorithm_of(name, own, algorithms, layers)
        stacked = len(own["codes"].shape) == 3
        describe = functools.partial(_expert if stacked else _matrix, name, algorithm, declared.block)
        matrices[name] = reading.one_or_each(name, own, describe, stacked)
    weights = reading.with_the_rest(folder, matrices, parts)
    reading.transpose_conv1d(folder, weights, list(weights))  # also those that it did not quantize
    return Checkpoint(weights=weights, kv_scales=kv_scales, rescales=_rescales(algorithms))


def _rescales(algorithms: set[str]) -> Literal["nothing", "columns", "rows and columns"]:
    if "NVFP4_AWQ" in algorithms:
        return "rows and columns"  # its export folds the factors of o_proj and down_proj into v_proj and up_proj
    return "columns" if algorithms & {"W4A16_AWQ", "W4A8_AWQ"} else "nothing"


def _storage(own: Parts) -> str | None:
    """How a matrix is stored, as far as its tensors tell."""
    codes, scale = own["codes"], own["scale"]
    if codes.dtype == FP8 and scale.dtype == torch.uint8:
        return "mxfp8"
    if codes.dtype == FP8:
        return "fp8"
    if codes.dtype == torch.uint8:
        return {FP8: "nvfp4", torch.uint8: "mxfp4"}.get(scale.dtype, "int4")
    return "int8" if codes.dtype == torch.int8 else None


def _algorithm_of(name: str, own: Parts, algorithms: set[str], layers: dict[str, str]) -> _Algorithm:
    """The algorithm that the configuration gives this layer, or else the only one that its tensors could be in."""
    named = [layers[key] for key in (_within_model(name), *reading.parents(_within_model(name))) if key in layers]
    candidates = {_ALGORITHMS[one] for one in named[:1] or algorithms}
    fitting = [one for one in candidates if one.storage.removeprefix("block ") == _storage(own)]
    if len(fitting) != 1:
        declared = " or ".join(sorted(named[:1] or algorithms)) or "no format"
        raise reading.malformed(name, own, f"cannot be matched with what the configuration declares, {declared}")
    return fitting[0]


def _within_model(name: str) -> str:
    """A name from the decoder layer's number on. What precedes it may differ between a model and its files."""
    if reading.NOT_THE_DECODER.search(name):
        return name
    within = re.sub(r"^.*?\.(?=\d+\.)", "", name)
    return within.replace(".block_sparse_moe.", ".mlp.")


def _matrix(name: str, algorithm: _Algorithm, block: int, own: Parts) -> Weight:
    """A matrix that is stored as (outputs, inputs)."""
    storage = algorithm.storage
    if len(own["codes"].shape) != 2:
        raise reading.malformed(name, own, "should be a matrix")
    if storage == "nvfp4":
        reading.require(name, own, "second_scale")
    rows, columns = own["codes"].shape
    if storage == "int4":
        rows *= 2
    elif storage in ("nvfp4", "mxfp4"):
        columns *= 2
    grid = _grid(storage, rows * columns, reading.count(own["scale"]), block)
    stored: Parts = {role: own[role] for role in ("codes", "second_scale") if role in own}
    stored["scale"] = reading.block_scales(name, own, (rows, columns), grid)
    inputs = None
    if algorithm.inputs:
        inputs = Inputs(algorithm.inputs, own.get("input_scale") if algorithm.calibrated else None)
    return Weight(
        shape=(rows, columns),
        parts=stored,
        decode=_decoder(storage, (rows, columns), grid),
        grid=grid,
        inputs=inputs,
        smoothing=own.get("smoothing"),
        positive=reading.float_scales(stored, "scale", "second_scale"),
        is_product=storage in ("fp8", "int8"),
    )


def _grid(storage: str, weights: int, scales: int, block: int) -> Grid:
    if storage == "block fp8":
        return Grid("fp8", block, block)
    if storage in ("fp8", "int8"):
        return Grid(storage, 1 if scales > 1 else 0)
    if storage in ("mxfp8", "mxfp4"):
        return Grid(storage, 1, _MX_BLOCK)
    return Grid(storage, 1, weights // scales)


def _expert(name: str, algorithm: _Algorithm, block: int, own: Parts) -> Weight:
    """One expert of gpt-oss or Llama 4, whose matrices and block scales are stored as (inputs, outputs)."""
    if algorithm.storage in ("int4", "int8") or algorithm == _ALGORITHMS["W4A8_NVFP4_FP8"]:
        raise reading.malformed(name, own, "is a stack of experts in a format that enginegate reads only for matrices")
    if algorithm.storage not in ("fp8", "nvfp4"):
        # ModelOpt quantizes these as they lie, so their blocks run along the outputs.
        lying = _matrix(name, algorithm, block, own)
        assert lying.grid is not None
        return replace(lying, grid=replace(lying.grid, rows=lying.grid.columns, columns=lying.grid.rows))
    turned = {role: reading.reshaped(own[role], *own[role].shape[::-1]) for role in ("codes", "scale")}
    upright = _matrix(name, algorithm, block, own | turned)
    scale = reading.reshaped(own["scale"], *upright.parts["scale"].shape[::-1])

    def decode(parts: Tensors) -> torch.Tensor:
        return upright.decode({**parts, "codes": parts["codes"].T, "scale": parts["scale"].T}).T

    stored = {**upright.parts, "codes": own["codes"], "scale": scale}
    return replace(upright, shape=upright.shape[::-1], parts=stored, decode=decode, is_product=False)


def _decoder(storage: str, shape: tuple[int, int], grid: Grid) -> Decode:
    if storage not in _TENSOR_CLASSES:
        return functools.partial(_decode, grid)
    module, class_name = _TENSOR_CLASSES[storage]
    tensor_class = getattr(reading.library(f"modelopt.torch.quantization.qtensor.{module}", "torch"), class_name)
    block_sizes = {-1: grid.columns, -2: grid.rows} if storage == "block fp8" else {-1: grid.columns}

    def decode(parts: Tensors) -> torch.Tensor:
        tensor = tensor_class(torch.Size(shape), torch.float32, parts["codes"])
        values: torch.Tensor = tensor.dequantize(torch.float32, scale=parts["scale"], block_sizes=block_sizes)
        return values

    return decode


def _decode(grid: Grid, parts: Tensors) -> torch.Tensor:
    codes, scales = parts["codes"], parts["scale"].float()
    if grid.number_format == "nvfp4":
        return reading.times_blocks(unpack_fp4(codes), scales * parts["second_scale"], grid.rows, grid.columns)
    if grid.number_format == "int4":
        codes = unpack_int4(codes)
    values = reading.times_blocks(codes, scales, grid.rows, grid.columns)
    if "second_scale" in parts:
        return rounded(values, parts["second_scale"], "fp8")  # W4A8's kernel takes the weights in FP8
    return values
