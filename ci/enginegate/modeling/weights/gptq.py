"""Reads GPTQ, whose 32-bit words each hold the codes of several inputs.

GPTQModel decodes only inside its own layers, and in half precision, so this does not call it.
"""

import functools
from pathlib import Path

import torch

from enginegate.artifacts.formats import GptqFormat
from enginegate.modeling.export import Grid
from enginegate.modeling.weights import reading
from enginegate.modeling.weights.reading import Parts
from enginegate.modeling.weights.stored import Checkpoint, Tensors, Weight, stored_parts

_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


def read(folder: Path, declared: GptqFormat) -> Checkpoint:
    parts = stored_parts(folder)
    matrices = {}
    for module in [key.removesuffix(".qweight") for key in parts if key.endswith(".qweight")]:
        own = reading.take(parts, f"{module}.", codes="qweight", scale="scales", zeros="qzeros", groups="g_idx")
        matrices[f"{module}.weight"] = _matrix(module, own, declared)
    weights = reading.with_the_rest(folder, matrices, parts)
    reading.transpose_conv1d(folder, weights, matrices)
    return Checkpoint(weights=weights)


def _matrix(name: str, own: Parts, declared: GptqFormat) -> Weight:
    reading.require(name, own, "scale", "zeros")
    codes, scale, zeros = own["codes"], own["scale"], own["zeros"]
    if any(len(part.shape) != 2 for part in (codes, scale, zeros)) or {codes.dtype, zeros.dtype} != {torch.int32}:
        raise reading.malformed(name, own, "is not in GPTQ's layout")
    groups, outputs = scale.shape
    bits = 32 * zeros.shape[1] // outputs
    if bits not in _ONE_IN_EACH_FIELD or codes.shape[1] != outputs or zeros.shape[0] != groups:
        raise reading.malformed(name, own, "is not in GPTQ's layout of 4 or 8 bits")
    inputs = codes.shape[0] * 32 // bits
    if not reading.reorders_inputs(name, own, inputs, groups):
        if inputs % groups:
            raise reading.malformed(name, own, f"does not give each of its {inputs} inputs a group")
        own.pop("groups", None)  # decoding is much quicker without
    return Weight(
        shape=(outputs, inputs),
        parts=own,
        decode=functools.partial(_decode, bits, declared.zeros_less_one),
        grid=Grid(f"int{bits}", 1, declared.group if inputs % groups else inputs // groups),
        positive=("scale",),
    )


def _decode(bits: int, zeros_less_one: bool, parts: Tensors) -> torch.Tensor:
    zeros = parts["zeros"]
    if zeros_less_one:
        # The one was taken from whole words, so a zero point of 0 has borrowed from its neighbour.
        zeros = zeros + _ONE_IN_EACH_FIELD[bits]
    zeros = reading.unsigned_fields(zeros, bits).T.contiguous()
    scales = parts["scale"].T.float().contiguous()
    values = reading.unsigned_fields(parts["codes"].T, bits).float()
    if "groups" in parts:  # with desc_act, a group's inputs lie anywhere
        return values.sub_(zeros.index_select(1, parts["groups"])).mul_(scales.index_select(1, parts["groups"]))
    values.unflatten(1, (scales.shape[1], -1)).sub_(zeros[..., None]).mul_(scales[..., None])
    return values
