"""Reads the tensors of a GGUF file, through the folder that `artifacts.gguf_source` makes for it."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from enginegate.artifacts.gguf_source import INDEX, INDEX_VERSION, NEEDS_EXTRA
from enginegate.artifacts.model_files import read_json
from enginegate.errors import InputError, SetupError
from enginegate.modeling.export import Grid
from enginegate.modeling.weights.stored import Checkpoint, Inputs, Part, Stack, Tensors, Weight

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_SCALE_EACH_16 = ("Q2_K", "Q3_K", "Q6_K")
"""The other types have a scale for each 32 values, or are near enough to that."""
_LONG_BLOCK = 256
_MIXTRAL_MATRICES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}

Weights = dict[str, Weight | Stack]


def read(folder: Path) -> Checkpoint:
    if not (folder / INDEX).is_file() or (index := read_json(folder / INDEX)).get("version") != INDEX_VERSION:
        raise InputError(f"{folder} says that its weights are in GGUF. Give the .gguf file itself.")
    config = read_json(folder / "config.json")
    files = [(folder / name).resolve() for name in index["files"]]
    weights: Weights = {}
    for name, tensor in index["tensors"].items():
        shape = tuple(tensor["shape"])
        part = _part(files[tensor["file"]], tensor["offset"], tensor["kind"], shape)
        if ".experts." in name and name.endswith(".weight"):
            weights[name] = tuple(_weight(part.row(expert), tensor["kind"], shape[1:]) for expert in range(shape[0]))
        else:
            weights[name] = _as_transformers_has_it(name, _weight(part, tensor["kind"], shape), config)
    if config["model_type"] == "gpt_oss":
        return Checkpoint(weights=_with_interleaved_experts(weights))
    return Checkpoint(weights=_with_single_experts(weights, config["model_type"]))


def dequantized(codes: torch.Tensor, kind: str) -> torch.Tensor:
    """The values of rows of blocks, in float32. transformers decodes most types where they lie, even on a GPU."""
    number = _library().GGMLQuantizationType[kind]
    try:
        from transformers.integrations.gguf.dequant import GGML_BLOCK, dequantize
    except ImportError:
        pass
    else:
        if number in GGML_BLOCK:
            values: torch.Tensor = dequantize(codes.flatten(), int(number))
            return values.view(*codes.shape[:-1], -1)
    return torch.from_numpy(_library().dequantize(codes.cpu().numpy(), number)).to(codes.device)


def _library() -> Any:
    try:
        import gguf
    except ImportError:
        raise SetupError(f"reading a GGUF file takes the package gguf. {NEEDS_EXTRA}") from None
    return gguf


def _block(kind: str) -> tuple[int, int]:
    """How many values a block of this type holds, and in how many bytes."""
    gguf = _library()
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return values, size


def _part(file: Path, offset: int, kind: str, shape: tuple[int, ...]) -> Part:
    if kind in _FLOATS:
        return Part(file, offset, _FLOATS[kind], shape)
    values, size = _block(kind)
    return Part(file, offset, torch.uint8, (*shape[:-1], shape[-1] // values * size))


def _weight(part: Part, kind: str, shape: tuple[int, ...]) -> Weight:
    if kind in _FLOATS:
        return Weight.plain(part)
    # ggml multiplies integers, so it first rounds the inputs to 8 bits: to Q8_K for the types with long blocks, and
    # to Q8_0 or Q8_1 for the rest. Its GPU kernels use blocks of 32 throughout, which is finer.
    values, _ = _block(kind)
    return Weight(
        shape=shape,
        parts={"codes": part},
        decode=lambda parts: dequantized(parts["codes"], kind),
        grid=_grid(kind),
        inputs=Inputs(Grid("int8", 1, _LONG_BLOCK if values == _LONG_BLOCK else 32)),
    )


def _grid(kind: str) -> Grid:
    """Plain rounding at the type's width, which is the first digit of its name."""
    if kind == "MXFP4":
        return Grid("mxfp4", 1, 32)
    bits = int(next(character for character in kind if character.isdigit()))
    return Grid(f"int{max(bits, 2)}", 1, 16 if kind in _SCALE_EACH_16 else 32)


def _as_transformers_has_it(name: str, weight: Weight, config: dict[str, Any]) -> Weight:
    """Undo what llama.cpp's converter does to a tensor."""
    family = config["model_type"]
    if family in ("llama", "mixtral") and (".q_proj." in name or ".k_proj." in name):
        return _then(weight, functools.partial(_pairs_to_halves, config["head_dim"]))
    if ".linear_attn." in name:
        return _then(weight, functools.partial(_linear_attention, name, config))
    if family.startswith(("gemma", "qwen3_5")) and name.endswith("norm.weight"):
        return replace(_then(weight, lambda values: values.float() - 1), dtype=torch.float32)
    if name.endswith("embed_tokens.weight") and not config.get("tie_word_embeddings", True):
        return replace(weight, inputs=None)  # it is only looked up
    return weight


def _then(weight: Weight, step: Callable[[torch.Tensor], torch.Tensor]) -> Weight:
    return replace(weight, decode=lambda parts: step(weight.decode(parts)))


def _pairs_to_halves(head_width: int, rows: torch.Tensor) -> torch.Tensor:
    """llama.cpp rotates neighbouring pairs of a head's values, and transformers its two halves against each other."""
    return torch.unflatten(rows, 0, (-1, head_width // 2, 2)).transpose(1, 2).flatten(0, 2)


def _linear_attention(name: str, config: dict[str, Any], values: torch.Tensor) -> torch.Tensor:
    """The file has each key head's first value head, then its second, and so on. transformers keeps them together."""
    if name.endswith("norm.weight"):
        return values
    if name.endswith("A_log"):
        values = values.neg().log()
    key_heads = config["linear_num_key_heads"]
    in_turn = config["linear_num_value_heads"] // key_heads
    axis = 1 if ".out_proj." in name else 0
    start = 2 * key_heads * config["linear_key_head_dim"] if ".in_proj_qkv." in name or ".conv1d." in name else 0
    before, heads = values.tensor_split([start], dim=axis)
    grouped = torch.unflatten(heads, axis, (in_turn, key_heads, -1)).transpose(axis, axis + 1).flatten(axis, axis + 2)
    return torch.cat((before, grouped), dim=axis)


def _with_single_experts(weights: Weights, family: str) -> Weights:
    """The original checkpoints of these models have a tensor for each matrix of each expert."""
    single: Weights = {}
    for name, entry in weights.items():
        if family == "mixtral":
            name = name.replace(".mlp.", ".block_sparse_moe.")
        if isinstance(entry, Weight):
            single[name] = entry
            continue
        experts, matrix, _ = name.rsplit(".", 2)
        if family == "mixtral":
            matrix = _MIXTRAL_MATRICES[matrix]
        single |= {f"{experts}.{number}.{matrix}.weight": weight for number, weight in enumerate(entry)}
    return single


def _with_interleaved_experts(weights: Weights) -> Weights:
    """gpt-oss stacks its experts as (inputs, outputs), and the outputs of `gate_up_proj` are gate and up in turn."""
    turned = {name: tuple(map(_transposed, one)) if isinstance(one, tuple) else one for name, one in weights.items()}
    joined: Weights = {}
    for name, entry in turned.items():
        if ".experts.up_proj." in name:
            continue
        if ".experts.gate_proj." in name:
            up: Any = turned[name.replace("gate_proj", "up_proj")]
            entry = tuple(map(_interleaved, entry, up)) if isinstance(entry, tuple) else _interleaved(entry, up)
        if ".experts." in name:
            name = name.replace("gate_proj", "gate_up_proj").removesuffix(".weight").replace(".bias", "_bias")
        joined[name] = entry
    return joined


def _transposed(weight: Weight) -> Weight:
    return replace(_then(weight, torch.t), shape=weight.shape[::-1])


def _interleaved(gate: Weight, up: Weight) -> Weight:
    def decode(parts: Tensors) -> torch.Tensor:
        up_values = up.decode({name: parts[f"up {name}"] for name in up.parts})
        return torch.stack((gate.decode(parts), up_values.to(gate.dtype)), dim=-1).flatten(-2)

    parts = {**gate.parts, **{f"up {name}": part for name, part in up.parts.items()}}
    return replace(gate, shape=(*gate.shape[:-1], 2 * gate.shape[-1]), parts=parts, decode=decode)
