"""Finds each of a model's weights among a GGUF file's tensors."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import gguf
import torch
import transformers

from enginegate.errors import InputError
from enginegate.modeling.gguf_folder.config import ROPE_FACTORS
from enginegate.modeling.gguf_folder.header import Header


def tensor_index(header: Header, config: Any) -> dict[str, dict[str, Any]]:
    """Each tensor's place, under transformers' name for it. Raises InputError unless the two sets match.

    A layer's experts are `mlp.experts.gate_proj.weight` and so on, each with the experts as its first dimension.
    """
    (architecture,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == header.architecture)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    wanted = {}
    for name, shape in _wanted(config):
        wanted[name_in_file(names, name) or name] = (name, shape)
    # Layers past the last are for drafting tokens, and play no part in the model's own answer.
    drafts = tuple(f"blk.{layer}." for layer in range(config.num_hidden_layers, header.size("block_count")))
    others = header.tensors.keys() - wanted.keys() - {ROPE_FACTORS}
    if left := sorted(name for name in others if not name.startswith(drafts)):
        raise header.refusal(f"the tensor {left[0]}")
    index = {}
    for stored_name, (name, shape) in wanted.items():
        tensor = header.tensors.get(stored_name)
        if tensor is None:
            raise InputError(f"{header.file} lacks the tensor {stored_name}. Convert the model again.")
        if _squeezed(tensor.shape) != _squeezed(shape):
            raise InputError(
                f"{header.file}: {stored_name} has the shape {tensor.shape}, where the metadata makes it {shape}. "
                "Convert the model again."
            )
        if not _can_decode(tensor.kind):
            raise header.refusal(f"tensors of type {tensor.kind}, such as {stored_name}")
        index[name] = asdict(tensor) | {"shape": shape}
    return index


def name_in_file(names: Any, name: str) -> str | None:
    """llama.cpp's name for one of transformers' tensors. `names` is the gguf package's map for the architecture."""
    name = name.replace(".sinks", ".sinks.weight").replace(".dt_bias", ".dt_proj.bias")
    found: str | None = names.get_name(name, try_suffixes=(".weight", ".bias"))
    return found


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """The converter drops the dimensions of 1."""
    return [length for length in shape if length != 1]


def _wanted(config: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The model's weights, in the shapes that GGUF gives them. A tied head is left out."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        shape = tuple(parameter.shape)
        layer, is_expert, matrix = name.partition(".experts.")
        if not is_expert:
            yield name, shape
            continue
        suffix = "bias" if matrix.endswith("_bias") else "weight"
        if config.model_type == "gpt_oss" and suffix == "weight":  # transformers holds these transposed
            shape = (shape[0], shape[2], shape[1])
        if matrix.startswith("gate_up"):
            for half in ("gate", "up"):
                yield f"{layer}.experts.{half}_proj.{suffix}", (shape[0], shape[1] // 2, *shape[2:])
        else:
            yield f"{layer}.experts.down_proj.{suffix}", shape


def _can_decode(kind: str) -> bool:
    number = gguf.GGMLQuantizationType[kind]
    _, block_bytes = gguf.GGML_QUANT_SIZES[number]
    try:
        gguf.dequantize(torch.zeros(1, block_bytes, dtype=torch.uint8).numpy(), number)
    except NotImplementedError:
        return False
    return True
