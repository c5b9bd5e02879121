"""Edits of a model's, an export's or an adapter's files. They run in a worker and suit any backend."""

import json
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from enginegate.artifacts.model_files import layer_of, model_files, read_json
from enginegate.errors import InputError, NotApplicable
from enginegate.modeling import export

Tensors = dict[str, torch.Tensor]
Config = dict[str, Any]
EDITS: dict[str, Callable[..., None]] = {}
"""Each edit by its name. It changes the configuration and the tensors in place."""
_SHARDS = 3
_FP8_BLOCK = 128
_MLP_IN = r"(gate_proj|up_proj|fc1|fc_in|dense_h_to_4h)\.(weight|bias)$"
_MLP_OUT = r"(down_proj|fc2|fc_out|dense_4h_to_h|mlp\.c_proj|w2)\.weight$"
_ATTENTION_OUT = r"(o_proj|out_proj|attn\.c_proj|(attention|self_attn)\.dense)\.weight$"


def apply(source: Path, names: tuple[str, ...], out: Path) -> None:
    """Copy `source` into `out` with the named edits made."""
    _copy_edited(source, dict.fromkeys(names, ()), out)


def apply_one(source: Path, name: str, arguments: tuple[object, ...], out: Path) -> None:
    """Copy `source` into `out` with one edit made, which takes these arguments after the tensors."""
    _copy_edited(source, {name: arguments}, out)


def _copy_edited(source: Path, edits: Mapping[str, tuple[object, ...]], out: Path) -> None:
    files = sorted(source.glob("*.safetensors"))
    if not files:
        raise InputError(f"{source}: the drill edits safetensors files, and there are none. Save the model again.")
    tensors = {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}
    config = read_json(source / "config.json") if (source / "config.json").is_file() else {}
    for file in model_files(source):
        if file.suffix not in (".safetensors", ".bin") and not file.name.endswith(".index.json"):
            target = out / file.relative_to(source)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, target)
    for name, arguments in edits.items():
        EDITS[name](config, tensors, *arguments)
    if config:
        (out / "config.json").write_text(json.dumps(config, indent=1))
    if "resharded" in edits:
        _save_in_shards(tensors, out)
    elif config:
        _save(tensors, out / "model.safetensors")
    else:
        # An adapter has no config.json, and its file keeps its name.
        _save(tensors, out / files[0].name)


def _save_in_shards(tensors: Tensors, out: Path) -> None:
    file_of = {}
    for index, name in enumerate(sorted(tensors)):
        file_of[name] = f"model-{index % _SHARDS + 1:05}-of-{_SHARDS:05}.safetensors"
    (out / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": file_of}))
    for file in set(file_of.values()):
        _save({name: tensor for name, tensor in tensors.items() if file_of[name] == file}, out / file)


def _save(tensors: Tensors, file: Path) -> None:
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file, {"format": "pt"})


def _edit(function: Callable[..., None]) -> None:
    """Register an edit under its function's name."""
    EDITS[function.__name__] = function


def _matching(tensors: Tensors, pattern: str, middle_layer: bool = False) -> list[str]:
    """The names of the tensors that match. With `middle_layer`, only those of the middle layer that has any."""
    names = sorted(name for name in tensors if re.search(pattern, name))
    if not names:
        raise NotApplicable(f"it has no tensor named like {pattern}")
    if not middle_layer:
        return names
    layers = sorted({layer_of(name) or 0 for name in names})
    middle = layers[len(layers) // 2]
    return [name for name in names if layer_of(name) == middle]


def _change(config: Config, keys: tuple[str, ...], change: Callable[[Any], Any]) -> None:
    """Change a setting under any of its names, at the top of the configuration or among its RoPE parameters."""
    parts = (config, config.get("rope_parameters") or {})
    places = [(part, key) for part in parts for key in keys if part.get(key)]
    if not places:
        raise NotApplicable(f"its config.json has no {keys[0]}")
    for part, key in places:
        part[key] = change(part[key])


def _rope(config: Config) -> Config:
    rope: Config = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if rope.get("rope_type", rope.get("type", "default")) == "default":
        raise NotApplicable("it has no RoPE scaling")
    return rope


def _inputs(config: Config, weight: torch.Tensor) -> torch.Tensor:
    """A view with one row for each input channel."""
    return weight if config["model_type"] == "gpt2" else weight.T


# Features given to a real model that lacks them. The result is a healthy model in its own right.


@_edit
def with_window(config: Config, tensors: Tensors) -> None:
    config.update(model_type="mistral", architectures=["MistralForCausalLM"], sliding_window=64)


@_edit
def with_scaled_rope(config: Config, tensors: Tensors) -> None:
    _scale_rope(config, rope_type="linear", factor=1.25)


@_edit
def with_long_rope(config: Config, tensors: Tensors) -> None:
    pairs = config["hidden_size"] // config["num_attention_heads"] // 2
    factors = {"short_factor": [1.0] * pairs, "long_factor": [1 + step / pairs for step in range(pairs)]}
    _scale_rope(
        config, rope_type="longrope", original_max_position_embeddings=128, attention_factor=1.0, factor=2.0, **factors
    )


def _scale_rope(config: Config, **scaling: Any) -> None:
    config.pop("rope_scaling", None)
    base = config.pop("rope_theta", None) or config["rope_parameters"]["rope_theta"]
    config["rope_parameters"] = {"rope_theta": base, **scaling}


@_edit
def with_block_fp8(config: Config, tensors: Tensors) -> None:
    """The layers' matrices in FP8 with a scale for each block, as DeepSeek and Qwen ship theirs."""
    for name in _matching(tensors, r"_proj(_with_mqa)?\.weight$"):
        rows, columns = tensors[name].shape
        padded = torch.nn.functional.pad(tensors[name].float(), (0, -columns % _FP8_BLOCK, 0, -rows % _FP8_BLOCK))
        blocks = padded.unflatten(1, (-1, _FP8_BLOCK)).unflatten(0, (-1, _FP8_BLOCK))
        scales = export.full_range_scale(blocks.abs().amax(dim=(1, 3), keepdim=True), "fp8")
        tensors[name] = export.to_codes(blocks, scales, "fp8").view(padded.shape)[:rows, :columns]
        tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0]
    config["quantization_config"] = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [_FP8_BLOCK, _FP8_BLOCK],
    }


@_edit
def with_large_keys(config: Config, tensors: Tensors) -> None:
    """Keys past FP8's range at a scale of 1, as in Qwen2. The queries make up for them exactly."""
    _scale_keys(tensors, 128)


@_edit
def with_larger_keys(config: Config, tensors: Tensors) -> None:
    """For a miniature, whose keys are so small that `with_large_keys` takes only its very largest past the range."""
    _scale_keys(tensors, 1024)


@_edit
def with_uneven_keys(config: Config, tensors: Tensors) -> None:
    """Layers whose keys differ in size, as trained ones do. A miniature's are all within a tenth of each other."""
    _scale_keys(tensors, 4, every=2)


@_edit
def with_small_embeddings(config: Config, tensors: Tensors) -> None:
    """A miniature's embeddings have a size of 1, beside which a norm's epsilon is lost in float32's own rounding."""
    for name in _matching(tensors, r"embed_tokens\.weight$"):
        tensors[name] /= 32


def _scale_keys(tensors: Tensors, factor: int, every: int = 1) -> None:
    """Multiply the keys of every so many layers, and divide their queries, so that attention stays as it is."""
    for pattern, by in ((r"k_proj\.weight$", factor), (r"q_proj\.weight$", 1 / factor)):
        for name in _matching(tensors, pattern):
            if (layer_of(name) or 0) % every == 0:
                tensors[name] *= by


# Changes that must not raise an alarm.


@_edit
def resharded(config: Config, tensors: Tensors) -> None:
    """`apply` spreads the tensors over three files."""


@_edit
def permuted(config: Config, tensors: Tensors) -> None:
    """The MLP's units in another order."""
    order = torch.randperm(config["intermediate_size"], generator=torch.Generator().manual_seed(0))
    for pattern, dim in ((_MLP_IN, 0), (_MLP_OUT, 1)):
        for name in _matching(tensors, pattern):
            tensors[name] = tensors[name].index_select(dim, order)


@_edit
def widened(config: Config, tensors: Tensors) -> None:
    """More MLP units, whose outputs count for nothing."""
    added = 128
    config["intermediate_size"] += added
    for name in _matching(tensors, _MLP_IN):
        tensors[name] = torch.cat((tensors[name], tensors[name][:added]))
    for name in _matching(tensors, _MLP_OUT):
        tensors[name] = torch.nn.functional.pad(tensors[name], (0, added))


# Defects in a model.


@_edit
def rope_base_halved(config: Config, tensors: Tensors) -> None:
    _change(config, ("rope_theta", "rotary_emb_base"), lambda base: base / 2)


@_edit
def rope_scaling_dropped(config: Config, tensors: Tensors) -> None:
    rope = _rope(config)
    kept: Config = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    rope.clear()
    rope.update(kept, rope_type="default")


@_edit
def long_rope_table_unused(config: Config, tensors: Tensors) -> None:
    rope = _rope(config)
    if "long_factor" not in rope:
        raise NotApplicable("it has no LongRoPE")
    rope["long_factor"] = rope["short_factor"]


@_edit
def norm_epsilon(config: Config, tensors: Tensors) -> None:
    _change(config, ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon"), lambda epsilon: epsilon * 10)


@_edit
def window_off_by_one(config: Config, tensors: Tensors) -> None:
    _require_window(config)
    config["sliding_window"] += 1


@_edit
def window_lost(config: Config, tensors: Tensors) -> None:
    _require_window(config)
    config["sliding_window"] = config["max_position_embeddings"]


def _require_window(config: Config) -> None:
    window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
    if not window or window >= config["max_position_embeddings"]:
        raise NotApplicable("it has no attention window")


@_edit
def attention_heads_lost(config: Config, tensors: Tensors) -> None:
    for name in _matching(tensors, _ATTENTION_OUT, middle_layer=True):
        channels = _inputs(config, tensors[name])
        channels[: len(channels) // 3] = 0


@_edit
def mlp_half_lost(config: Config, tensors: Tensors) -> None:
    for name in _matching(tensors, _MLP_OUT, middle_layer=True):
        channels = _inputs(config, tensors[name])
        channels[: len(channels) // 2] = 0


@_edit
def block_gain(config: Config, tensors: Tensors, layer: int, block: str, gain: float) -> None:
    """One layer's attention or MLP, in a model with no biases, has its output multiplied by `gain`."""
    for name in _matching(tensors, _ATTENTION_OUT if block == "attention" else _MLP_OUT):
        if layer_of(name) == layer:
            tensors[name] *= gain


@_edit
def fused_mlp_cut_whole(config: Config, tensors: Tensors) -> None:
    """What two ranks compute when each reads its contiguous half of [gate; up] as its own [gate; up]."""
    for name in _matching(tensors, r"gate_up_proj\.weight$"):
        first, second, third, fourth = tensors[name].chunk(4)
        tensors[name] = torch.cat((first, third, second, fourth))


@_edit
def bias_once_per_rank(config: Config, tensors: Tensors) -> None:
    for name in _matching(tensors, _MLP_OUT.replace("weight", "bias")):
        tensors[name] *= 2


# Defects in a quantized export.


@_edit
def fused_scale_not_requantized(config: Config, tensors: Tensors) -> None:
    for name in _matching(tensors, r"(gate_proj|w1)\.weight_scale$"):
        tensors[name] *= 1.25


@_edit
def rare_expert_scale(config: Config, tensors: Tensors) -> None:
    for name in _matching(tensors, r"experts\.3\.w1\.weight_scale$", middle_layer=True):
        tensors[name] *= 1.25


@_edit
def kv_range_exceeded(config: Config, tensors: Tensors) -> None:
    for name in _matching(tensors, r"\.[kv]_scale$"):
        tensors[name].fill_(1.0)


# A defect in an adapter.


@_edit
def adapter_keys_unmatched(config: Config, tensors: Tensors) -> None:
    for name in list(tensors):
        unmatched = name.replace("base_model.model.", "base_model.model.language_model.")
        tensors[unmatched] = tensors.pop(name)
