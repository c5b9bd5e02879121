"""Reads compressed-tensors, the format of LLM Compressor, with that library's own functions.

They are given float32 scales, since the library otherwise rounds its result to half precision.
"""

import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from enginegate.artifacts.formats import CompressedFormat, Rounding, Scheme
from enginegate.modeling.export import FP8, Grid
from enginegate.modeling.weights import reading
from enginegate.modeling.weights.reading import Parts
from enginegate.modeling.weights.stored import Checkpoint, Inputs, Tensors, Weight, stored_parts

_EXTRA = "compressed-tensors"
_CODES = {
    "fp8": (FP8,),
    "mxfp8": (FP8,),
    "int8": (torch.int8, torch.int32),
    "int4": (torch.int8, torch.int32),
    "nvfp4": (torch.uint8,),
    "mxfp4": (torch.uint8,),
}
"""The types that each number format's codes may be stored in."""


def read(folder: Path, declared: CompressedFormat) -> Checkpoint:
    parts = stored_parts(folder)
    kv_scales = reading.take_kv_scales(parts)
    for name in [key for key in parts if key.endswith((".k_zero_point", ".v_zero_point"))]:
        del parts[name]  # an FP8 cache has none, but some releases store zeros
    matrices = {}
    for module in [key.removesuffix(".weight_scale") for key in parts if key.endswith(".weight_scale")]:
        own = _take_matrix(parts, module)
        matrices[f"{module}.weight"] = _matrix(module, own, _scheme_of(module, own, declared))
    return Checkpoint(
        weights=reading.with_the_rest(folder, matrices, parts),
        kv_scales=kv_scales,
        # The configuration does not say whether AWQ or SmoothQuant ran first.
        rescales="rows and columns" if matrices else "nothing",
    )


def _take_matrix(parts: Parts, module: str) -> Parts:
    own = reading.take(parts, f"{module}.", codes="weight")
    own |= reading.take(
        parts,
        f"{module}.",
        codes="weight_packed",
        scale="weight_scale",
        global_scale="weight_global_scale",
        zeros="weight_zero_point",
        groups="weight_g_idx",
        shape="weight_shape",
        input_scale="input_scale",
        input_global_scale="input_global_scale",
        input_zeros="input_zero_point",
    )
    reading.require(module, own, "codes")
    return own


def _scheme_of(module: str, own: Parts, declared: CompressedFormat) -> Scheme:
    """The config group of a layer. As in the library, a name counts before a pattern, and a pattern before a class."""
    if any(_matches(module, target) for target in declared.ignored):
        raise reading.malformed(module, own, "is quantized, though the configuration's `ignore` lists it")
    by_target = {target: scheme for scheme in declared.schemes for target in scheme.targets}
    for target in sorted(by_target, key=lambda target: (target.startswith("re:"), target)):
        if _matches(module, target):
            return by_target[target]
    class_name = "Embedding" if "embed_tokens" in module else "Linear"
    if class_name in by_target:
        return by_target[class_name]
    if len(declared.schemes) == 1:
        return declared.schemes[0]
    raise reading.malformed(module, own, "is quantized, but is in none of the configuration's groups")


def _matches(module: str, target: str) -> bool:
    if target.startswith("re:"):
        return re.match(target.removeprefix("re:"), module) is not None
    return target == module


def _matrix(module: str, own: Parts, scheme: Scheme) -> Weight:
    rounding = scheme.weights
    assert rounding is not None, "find_format refuses a group with no weights"
    grid = Grid(rounding.number_format, *rounding.block)
    codes = own["codes"]
    if codes.dtype not in _CODES[grid.number_format] or len(codes.shape) != 2:
        raise reading.malformed(module, own, f"should be a matrix in {grid.number_format}")
    shape = _shape(module, own, rounding)
    stored = {"codes": codes, "scale": reading.block_scales(module, own, shape, grid)}
    needed = [] if rounding.symmetric else ["zeros"]
    if grid.number_format == "nvfp4":
        needed.append("global_scale")
    reading.require(module, own, *needed)
    stored |= {role: own[role] for role in needed}
    if reading.reorders_inputs(module, own, shape[1], stored["scale"].shape[1]):
        stored["groups"] = own["groups"]
    is_plain = codes.dtype in (FP8, torch.int8) and grid.number_format in ("fp8", "int8") and rounding.symmetric
    return Weight(
        shape=shape,
        parts=stored,
        decode=_decoder(rounding, shape),
        grid=grid,
        inputs=_inputs(module, own, scheme.input_activations),
        positive=reading.float_scales(stored, "scale", "global_scale"),
        is_product=is_plain and not grid.columns,
    )


def _shape(module: str, own: Parts, rounding: Rounding) -> tuple[int, int]:
    rows, stored_columns = own["codes"].shape
    if own["codes"].dtype == torch.uint8:
        return rows, 2 * stored_columns
    if own["codes"].dtype != torch.int32:
        return rows, stored_columns
    reading.require(module, own, "shape")
    columns = int(own["shape"].read()[-1])
    if math.ceil(columns * rounding.num_bits / 32) != stored_columns:
        raise reading.malformed(module, own, f"should hold {columns} columns of {rounding.num_bits} bits")
    return rows, columns


def _inputs(module: str, own: Parts, rounding: Rounding | None) -> Inputs | None:
    if rounding is None:
        return None
    if rounding.number_format == "nvfp4" and rounding.dynamic is not True:
        reading.require(module, own, "input_global_scale")
        return Inputs(Grid("nvfp4"), own["input_global_scale"], divides=True)
    grid = Grid(rounding.number_format, *rounding.block)
    if rounding.dynamic:
        return Inputs(grid)
    reading.require(module, own, "input_scale")
    return Inputs(grid, own["input_scale"])


def _decoder(rounding: Rounding, shape: tuple[int, int]) -> Callable[[Tensors], torch.Tensor]:
    return functools.partial(_decode, _library_arguments(*rounding.block), rounding.num_bits, shape)


@functools.cache
def _library_arguments(rows: int, columns: int) -> Any:
    """The library's description of a block. Its `dequantize` reads nothing else from it."""
    arguments = reading.library("compressed_tensors.quantization", _EXTRA).QuantizationArgs
    if rows > 1:
        return arguments(strategy="block", block_structure=[rows, columns])
    if columns:
        return arguments(strategy="group", group_size=columns)
    return arguments(strategy="channel" if rows else "tensor")


def _decode(arguments: Any, bits: int, shape: tuple[int, int], parts: Tensors) -> torch.Tensor:
    from compressed_tensors.compressors import unpack_fp4_from_uint8, unpack_from_int32
    from compressed_tensors.quantization import dequantize

    codes, zeros = parts["codes"], parts.get("zeros")
    scales = reading.scale_values(parts["scale"])
    if codes.dtype == torch.int32:
        codes = unpack_from_int32(codes, bits, shape)
    elif codes.dtype == torch.uint8:
        codes = unpack_fp4_from_uint8(codes, *shape, dtype=torch.float32)
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = unpack_from_int32(zeros, bits, scales.shape, packed_dim=0)
    if "groups" in parts:
        # With act order a group's inputs lie anywhere. The library has dropped that, so each input gets its own scale.
        scales = scales.index_select(1, parts["groups"])
        zeros = None if zeros is None else zeros.index_select(1, parts["groups"])
        arguments = _library_arguments(1, 1)
    values: torch.Tensor = dequantize(
        codes, scales, zeros, arguments, dtype=torch.float32, global_scale=parts.get("global_scale")
    )
    return values
