"""Learns a model's shape and size from its files, without importing torch."""

import contextlib
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from enginegate.artifacts.formats import find_format
from enginegate.artifacts.model_files import read_json, tensor_header
from enginegate.errors import InputError
from enginegate.plan.settings import DTYPE_BYTES
from enginegate.plan.shape import Shape

Headers = Mapping[str, Mapping[str, Any]]
"""The dtype, shape and offsets of each tensor, by its name."""
_INDEX = "model.safetensors.index.json"
_DRAFT_LAYER = re.compile(r"(?:^|\.)mtp[._]|^model\.(?:language_model\.)?layers\.(?P<index>\d+)\.")
_BESIDE_A_WEIGHT = re.compile(
    r"(scale(s|_inv|_2)?|zero_point|qzeros|g_idx|weight_shape|amax|absmax|quant_map|quant_state\..*)$"
)
"""The ends of the names of tensors that only say how to read a quantized weight."""


def configured_shape(folder: Path) -> Shape:
    """The shape as the folder's configuration gives it, with no look at the tensors."""
    shape = Shape.from_config(read_json(folder / "config.json"))
    if found := find_format(folder):
        method = "compressed-tensors" if found.reader == "compressed" else found.reader
        shape = shape.model_copy(update={"quant": found.quant, "kv_cache": found.kv_cache, "quant_method": method})
    return shape


def read_shape(folder: Path) -> Shape:
    """The shape of the model in a folder, which may lack its weights."""
    shape = configured_shape(folder)
    if gguf_files := [file for file in folder.glob("*.gguf") if file.is_file() and shape.quant == "gguf"]:
        return shape.model_copy(update={"stored_bytes": sum(file.stat().st_size for file in gguf_files)})
    if headers := _local_headers(folder) or _hub_headers(folder):
        with contextlib.suppress(KeyError, TypeError, ValueError):  # whatever loads the weights reports a bad header
            return _counted(shape, headers)
    if size := _size_in_index(folder, shape):
        return shape.model_copy(update={"size": size, "rough_size": False})
    return shape


def _counted(shape: Shape, headers: Headers) -> Shape:
    """The shape with the size of these tensors."""
    size = 0
    stored_bytes = 0
    for name, tensor in headers.items():
        if _is_draft(name, shape) or _is_buffer(name, tensor):
            continue
        start, end = tensor["data_offsets"]
        stored_bytes += end - start
        if not shape.quant:
            size += math.prod(tensor["shape"])
        elif not _BESIDE_A_WEIGHT.search(name):
            size += math.prod(tensor["shape"]) * _values_per_element(tensor["dtype"], shape)
    counts = {"size": size, "rough_size": False, "stored_bytes": stored_bytes if shape.quant else 0}
    return shape.model_copy(update=counts)


def _is_draft(name: str, shape: Shape) -> bool:
    """Whether a tensor is for multi-token prediction. DeepSeek stores that as one more layer, which is not loaded."""
    found = _DRAFT_LAYER.search(name)
    return found is not None and (found["index"] is None or int(found["index"]) >= shape.layers)


def _is_buffer(name: str, tensor: Mapping[str, Any]) -> bool:
    """Older checkpoints store RoPE's frequencies and a causal mask beside the weights."""
    return name.endswith("inv_freq") or (name.endswith(".bias") and len(tensor["shape"]) == 4)


def _values_per_element(dtype: str, shape: Shape) -> int:
    """How many weights one element of a quantized checkpoint's tensor holds."""
    if dtype == "U8":
        return 2
    if dtype == "I32":
        return 4 if shape.quant in ("int8_wo", "int8_sq") else 8
    return 1


def _local_headers(folder: Path) -> Headers:
    """Empty unless every file is there and whole. Whatever loads the weights says what is wrong with them."""
    files = {file for file in folder.glob("*.safetensors") if not file.name.startswith(("consolidated", "adapter"))}
    try:
        if listed := _weight_map(folder):
            files = {folder / str(name) for name in listed.values()}
        return {name: tensor for file in files for name, tensor in tensor_header(file).items()}
    except (InputError, OSError):
        return {}


def _weight_map(folder: Path) -> dict[str, Any]:
    """The file of each tensor, if the checkpoint has several."""
    listed = read_json(folder / _INDEX).get("weight_map") if (folder / _INDEX).is_file() else None
    return listed if isinstance(listed, dict) else {}


def _hub_headers(folder: Path) -> Headers:
    """If the folder is in the hub's cache, the headers of the weights that were not downloaded. Empty on a failure."""
    kind, _, repository = folder.parent.parent.name.partition("--")
    if folder.parent.name != "snapshots" or kind != "models" or any(folder.glob("pytorch_model*")):
        return {}
    import huggingface_hub as hub  # slow to import, and planning seldom needs it

    with contextlib.suppress(Exception):  # the hub's client raises its HTTP library's errors too
        kept = hub.cached_assets_path("enginegate", repository, "headers") / f"{folder.name}.json"
        with contextlib.suppress(OSError, ValueError):
            return dict(json.loads(kept.read_bytes()))
        metadata = hub.get_safetensors_metadata(repository.replace("--", "/"), revision=folder.name)
        headers = {
            name: {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": tensor.data_offsets}
            for file in metadata.files_metadata.values()
            for name, tensor in file.tensors.items()
        }
        with contextlib.suppress(OSError):
            kept.write_text(json.dumps(headers), encoding="utf-8")
        return headers
    return {}


def _size_in_index(folder: Path, shape: Shape) -> int:
    """The number of weights that an unquantized checkpoint's index implies, or 0 if it implies none."""
    with contextlib.suppress(InputError, KeyError, TypeError, ValueError):
        names = _weight_map(folder)
        if names and not shape.quant and not any(_is_draft(name, shape) for name in names):
            config = read_json(folder / "config.json")
            total_bytes = int(read_json(folder / _INDEX)["metadata"]["total_size"])
            return max(total_bytes, 0) // DTYPE_BYTES[config.get("dtype") or config["torch_dtype"]]
    return 0
