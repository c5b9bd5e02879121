"""Reads MXFP4 as gpt-oss ships it, with transformers' own function. Only the experts are quantized."""

from pathlib import Path

import torch

from enginegate.modeling.export import Grid
from enginegate.modeling.weights import reading
from enginegate.modeling.weights.reading import Parts
from enginegate.modeling.weights.stored import Checkpoint, Inputs, Stack, Tensors, Weight, stored_parts

_BLOCK = 32


def read(folder: Path) -> Checkpoint:
    parts = stored_parts(folder)
    matrices: dict[str, Weight | Stack] = {}
    for name in [key.removesuffix("_blocks") for key in parts if key.endswith("_blocks")]:
        own = reading.take(parts, name, codes="_blocks", scale="_scales")
        reading.require(name, own, "scale")
        codes, scale = own["codes"], own["scale"]
        if len(scale.shape) != 3 or codes.shape != (*scale.shape, _BLOCK // 2) or scale.dtype != torch.uint8:
            raise reading.malformed(name, own, f"should be a stack of experts with a byte of scale for {_BLOCK} values")
        matrices[name] = reading.one_or_each(name, own, _expert, stacked=True)
    return Checkpoint(weights=reading.with_the_rest(folder, matrices, parts))


def _expert(own: Parts) -> Weight:
    outputs, blocks = own["scale"].shape
    return Weight(
        shape=(blocks * _BLOCK, outputs),
        parts=own,
        decode=_decode,
        grid=Grid("mxfp4", 1, _BLOCK),
        inputs=Inputs(Grid("mxfp8", 1, _BLOCK)),  # as the kernels for Blackwell take them
    )


def _decode(parts: Tensors) -> torch.Tensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    codes = parts["codes"]
    stack: torch.Tensor = convert_moe_packed_tensors(codes[None], parts["scale"][None], dtype=torch.float32)
    return stack[0].to(codes.device)  # transformers 4 moves the work to a GPU if there is one
