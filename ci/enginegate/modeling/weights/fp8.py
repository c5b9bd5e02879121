"""Reads FP8 as DeepSeek, Qwen and Mistral ship it, with a scale for each block or for each matrix.

transformers has a function for this, but it infers a block's size from the shapes, and so misreads or refuses a matrix
whose last blocks are partial.
"""

import functools
import re
from pathlib import Path

import torch

from enginegate.artifacts.formats import Fp8Format
from enginegate.modeling.export import FP8, Grid
from enginegate.modeling.weights import reading
from enginegate.modeling.weights.reading import Parts
from enginegate.modeling.weights.stored import Checkpoint, Inputs, Stack, Tensors, Weight, stored_parts

# Despite its name, a `scale_inv` multiplies the codes.
_SCALE = re.compile(r"(?P<codes>.+?)(_scale_inv|(?<=\.weight)_scale)")


def read(folder: Path, declared: Fp8Format) -> Checkpoint:
    parts = stored_parts(folder)
    kv_scales = reading.take_kv_scales(parts)
    matrices: dict[str, Weight | Stack] = {}
    for match in filter(None, map(_SCALE.fullmatch, list(parts))):
        name = match["codes"]
        own = reading.take(parts, "", codes=name, scale=match[0])
        prefix = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
        own |= reading.take(parts, prefix, input_scale="input_scale")
        own |= reading.take(parts, prefix, input_scale="activation_scale")
        reading.require(name, own, "codes")
        describe = functools.partial(_matrix, name, declared)
        matrices[name] = reading.one_or_each(name, own, describe, stacked=len(own["codes"].shape) == 3)
    return Checkpoint(weights=reading.with_the_rest(folder, matrices, parts), kv_scales=kv_scales)


def _matrix(name: str, declared: Fp8Format, own: Parts) -> Weight:
    codes = own["codes"]
    if codes.dtype != FP8 or len(codes.shape) != 2:
        raise reading.malformed(name, own, "should be a matrix in FP8 (E4M3)")
    rows, columns = codes.shape
    by_row = reading.count(own["scale"]) > 1
    grid = Grid("fp8", *declared.block) if declared.block else Grid("fp8", 1 if by_row else 0)
    if declared.calibrated:
        reading.require(name, own, "input_scale")
        inputs = Inputs(Grid("fp8"), own["input_scale"])
    elif declared.block:
        inputs = Inputs(Grid("mxfp8" if declared.power_of_two_scales else "fp8", 1, grid.columns))
    else:
        inputs = Inputs(Grid("fp8", grid.rows))
    return Weight(
        shape=codes.shape,
        parts={"codes": codes, "scale": reading.block_scales(name, own, (rows, columns), grid)},
        decode=functools.partial(_decode, grid),
        grid=grid,
        inputs=inputs,
        positive=reading.float_scales(own, "scale"),
        is_product=not declared.block and name.endswith(".weight") and own["scale"].dtype.itemsize > 1,
    )


def _decode(grid: Grid, parts: Tensors) -> torch.Tensor:
    return reading.times_blocks(parts["codes"], reading.scale_values(parts["scale"]), grid.rows, grid.columns)
