"""What the files of a model, an adapter or a quantized export say."""

import json
import math
import re
from pathlib import Path
from typing import Any

from enginegate.errors import InputError
from enginegate.plan.files import read_text
from enginegate.plan.settings import Dtype

EXPORT_CONFIG = "hf_quant_config.json"
"""The file in which ModelOpt says how it quantized a checkpoint."""
MORE_TEMPLATES = "additional_chat_templates"
"""The folder in which a model keeps its chat templates other than the default one."""
CHANGES_THE_BASE = "changes the base model's own weights, so it cannot be served beside other requests"
_HARMLESS_STARTS = ("gaussian", "eva", "orthogonal")
"""peft repeats an adapter's initialisation as it loads it. Any other, such as PiSSA's, may rewrite the base model."""
_DTYPES: dict[str, Dtype] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_MODEL_SUFFIXES = (".json", ".safetensors", ".gguf", ".bin", ".model", ".txt", ".jinja", ".tiktoken", ".py")
_NO_TEXT_WEIGHT = re.compile(r"vision|visual|audio|(^|\.)mtp\.|_scale|\.bias$")
"""Towers, draft heads, a quantized matrix's scales, and the causal masks of old checkpoints."""
_MAX_JSON_BYTES = 2**24
_LENGTH_BYTES = 8
"""A safetensors file starts with the length of its JSON header, in this many bytes."""
_MAX_HEADER_BYTES = 2**27
"""No more than this is read as a header, whatever length a damaged file gives."""


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(read_text(path, _MAX_JSON_BYTES))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: not valid JSON: {error.msg}.") from None
    if not isinstance(data, dict):
        raise InputError(f"{path}: expected a JSON object.")
    return data


def model_files(folder: Path) -> list[Path]:
    """The weights, configuration, tokenizer and code of a model or an adapter."""
    files = [*folder.iterdir(), *folder.glob(f"{MORE_TEMPLATES}/*.jinja")]
    return sorted(file for file in files if file.is_file() and file.suffix in _MODEL_SUFFIXES)


def layer_of(name: str) -> int | None:
    """The decoder layer that a tensor or module belongs to."""
    found = re.search(r"(?:^|\.)(\d+)\.", name)
    return int(found[1]) if found else None


def layer_weight_count(folder: Path) -> int:
    """How many values the decoder layers' matrices hold, from the safetensors headers."""
    count = 0
    for file in weight_files(folder):
        for name, tensor in tensor_header(file).items():
            if layer_of(name) is not None and len(tensor["shape"]) > 1 and not _NO_TEXT_WEIGHT.search(name):
                values_per_element = 2 if tensor["dtype"] == "U8" else 1  # U8 packs INT4
                count += math.prod(tensor["shape"]) * values_per_element
    if not count and not any(folder.glob("*.gguf")):
        raise InputError(f"{folder} has no decoder layers in safetensors files. Save the model again.")
    return count


def stored_dtype(folder: Path) -> Dtype | None:
    """The precision of the weights, if all are in safetensors files and have the same one."""
    found = {tensor["dtype"] for file in folder.glob("*.safetensors") for tensor in tensor_header(file).values()}
    return _DTYPES.get(found.pop()) if len(found) == 1 else None


def adapter_config(folder: Path) -> dict[str, Any]:
    """An adapter's configuration. Raises InputError unless the adapter is whole and of a kind that can be served."""
    if not (folder / "adapter_config.json").is_file():
        problem = "has no adapter_config.json" if folder.is_dir() else "is not a folder"
        raise InputError(f"{folder} {problem}. Give the folder that peft's save_pretrained wrote.")
    if not any(folder.glob("adapter_model.*")):
        raise InputError(f"{folder} has no adapter_model.safetensors.")
    require_whole_weights(folder)
    config = read_json(folder / "adapter_config.json")
    if config.get("peft_type") not in ("LORA", "PROMPT_TUNING") or config.get("use_dora"):
        kind = "DoRA" if config.get("use_dora") else config.get("peft_type")
        raise InputError(
            f"{folder} is a {kind} adapter. Only LoRA and prompt tuning can share a batch; merge it into the model."
        )
    if config["peft_type"] == "LORA":
        _require_base_unchanged(folder, config)
    return config


def adapts_experts(folder: Path) -> bool:
    """Whether an adapter changes the routed experts' matrices."""
    names = [name for file in folder.glob("*.safetensors") for name in tensor_header(file)]
    return bool(adapter_config(folder).get("target_parameters")) or any(".experts." in name for name in names)


def _require_base_unchanged(folder: Path, config: dict[str, Any]) -> None:
    start = config.get("init_lora_weights", True)
    if not isinstance(start, bool | None) and str(start).lower() not in _HARMLESS_STARTS:
        raise InputError(
            f"{folder} has init_lora_weights: {start}, which {CHANGES_THE_BASE}. Save it as a plain LoRA adapter, with "
            "peft's `path_initial_model_for_weight_conversion`, or merge it into the model."
        )
    if config.get("layer_replication"):
        raise InputError(f"{folder} has layer_replication, which {CHANGES_THE_BASE}. Merge it into the model.")
    if config.get("bias") in (None, "none"):
        return
    # A model with no biases gives it none to train.
    tensors = [name for file in folder.glob("*.safetensors") for name in tensor_header(file)]
    if any(name.endswith(".bias") and ".lora_" not in name for name in tensors):
        raise InputError(f"{folder} has bias: {config['bias']}, which {CHANGES_THE_BASE}. Merge it into the model.")


def require_whole_weights(folder: Path) -> None:
    """Raise an InputError if one of the folder's safetensors files is damaged or gone. Only headers are read."""
    for file in folder.glob("*.safetensors"):
        if not file.is_file():
            raise InputError(f"{file} is a link to nothing. Download or save it again.")
        tensor_header(file)


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that transformers would load. Some folders hold the weights again, in other files."""
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    index = folder / "model.safetensors.index.json"
    if not index.is_file():
        return sorted(folder.glob("*.safetensors"))
    files = sorted({folder / name for name in read_json(index).get("weight_map", {}).values()})
    for file in files:
        if not file.is_file():
            raise InputError(f"{file} is missing, though {index.name} lists it. Download or save the model again.")
    return files


def tensor_start(file: Path) -> int:
    """Where the data of a safetensors file begins. The offsets in its header count from there."""
    with file.open("rb") as stream:
        return _LENGTH_BYTES + int.from_bytes(stream.read(_LENGTH_BYTES), "little")


def tensor_header(file: Path) -> dict[str, Any]:
    """Each tensor's dtype, shape and offsets in a safetensors file. Raises InputError if the file is not whole."""
    with file.open("rb") as stream:
        length = min(int.from_bytes(stream.read(_LENGTH_BYTES), "little"), _MAX_HEADER_BYTES)
        try:
            header = dict(json.loads(stream.read(length)))
            header.pop("__metadata__", None)
            data_bytes = max(tensor["data_offsets"][1] for tensor in header.values())
            whole = _LENGTH_BYTES + length + data_bytes <= file.stat().st_size
        except (ValueError, TypeError, KeyError):
            whole = False
    if not whole:
        raise InputError(f"{file} is damaged. Download or save it again.")
    return header
