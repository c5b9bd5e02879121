"""Reads AWQ in its usual layout, GEMM, whose 32-bit words each hold the codes of eight outputs.

AutoAWQ is no longer maintained, and its last release was tested with transformers 4.51, so this does not call it.
"""

from pathlib import Path

import torch

from enginegate.modeling.export import Grid
from enginegate.modeling.weights import reading
from enginegate.modeling.weights.reading import Parts
from enginegate.modeling.weights.stored import Checkpoint, Tensors, Weight, stored_parts

_CODES_IN_A_WORD = 8


def read(folder: Path) -> Checkpoint:
    parts = stored_parts(folder)
    matrices = {}
    for module in [key.removesuffix(".qweight") for key in parts if key.endswith(".qweight")]:
        own = reading.take(parts, f"{module}.", codes="qweight", scale="scales", zeros="qzeros")
        matrices[f"{module}.weight"] = _matrix(module, own)
    for name, part in parts.items():
        if name.endswith(".scales"):  # in models with no gate, such as Falcon, AWQ divides an activation by these
            raise reading.malformed(name, {"scale": part}, "scales an activation function, which is not supported")
    return Checkpoint(weights=reading.with_the_rest(folder, matrices, parts), rescales="rows and columns")


def _matrix(name: str, own: Parts) -> Weight:
    reading.require(name, own, "scale", "zeros")
    codes, scale, zeros = own["codes"], own["scale"], own["zeros"]
    if any(len(part.shape) != 2 for part in own.values()) or {codes.dtype, zeros.dtype} != {torch.int32}:
        raise reading.malformed(name, own, "is not in AWQ's GEMM layout")
    inputs, words = codes.shape
    groups, outputs = scale.shape
    if outputs != words * _CODES_IN_A_WORD or zeros.shape != (groups, words) or inputs % groups:
        raise reading.malformed(name, own, "is not in AWQ's GEMM layout")
    grid = Grid("int4", 1, inputs // groups)
    return Weight(shape=(outputs, inputs), parts=own, decode=_decode, grid=grid, positive=("scale",))


def _decode(parts: Tensors) -> torch.Tensor:
    scales = parts["scale"].float()
    codes: torch.Tensor = _unpacked(parts["codes"]).unflatten(0, (len(scales), -1))
    codes -= _unpacked(parts["zeros"])[:, None]
    return (codes * scales[:, None]).flatten(0, 1).T


def _unpacked(words: torch.Tensor) -> torch.Tensor:
    """A word holds its eight outputs in the order 0, 2, 4, 6, 1, 3, 5, 7."""
    fields = reading.unsigned_fields(words, 4).view(torch.int8)
    return fields.view(len(fields), -1, 2, 4).transpose(2, 3).flatten(1)
