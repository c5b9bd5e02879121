"""Writes a Llama model as the GGUF file that llama.cpp serves. conda-forge's llama.cpp ships no converter."""

import subprocess
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors.torch import load_file

from enginegate.artifacts.model_files import read_json
from enginegate.errors import NotApplicable, SetupError
from enginegate.modeling.conversion.generation import stated_settings
from enginegate.modeling.loading import end_tokens, load_config

FILE = "model.gguf"
_PRE_TOKENIZERS = {("ByteLevel",): "gpt-2", ("Digits", "ByteLevel"): "smollm"}
"""llama.cpp's name for each sequence of steps by which a tokenizer splits text."""


def write(folder: Path, kind: str, out: Path) -> None:
    """Write the model in `folder` as `FILE` in `out`. `kind` is F16, F32 or one of llama-quantize's types."""
    if kind in ("F16", "F32"):
        _convert(folder, out / FILE, half=kind == "F16")
        return
    unquantized = out / "half.gguf"
    _convert(folder, unquantized, half=True)
    if subprocess.run(["llama-quantize", unquantized, out / FILE, kind], check=False).returncode:
        raise SetupError(f"llama-quantize could not make a {kind} file. Its output is in the build worker's log.")
    unquantized.unlink()


def _convert(folder: Path, target: Path, half: bool) -> None:
    config = read_json(folder / "config.json")
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if config.get("model_type") != "llama" or rope.get("rope_type", rope.get("type", "default")) != "default":
        raise NotApplicable(f"{folder}: only Llama models with unscaled RoPE can be written as GGUF here.")
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16 if half else gguf.LlamaFileType.ALL_F32)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(float(rope.get("rope_theta") or config["rope_theta"]))
    _add_tokenizer(writer, folder, config)
    _add_sampling_defaults(writer, folder)
    _add_tensors(writer, folder, config, half)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_sampling_defaults(writer: Any, folder: Path) -> None:
    adders = {
        "temperature": writer.add_sampling_temp,
        "top_k": writer.add_sampling_top_k,
        "top_p": writer.add_sampling_top_p,
        "min_p": writer.add_sampling_min_p,
        "repetition_penalty": writer.add_sampling_penalty_repeat,
    }
    for key, value in stated_settings(folder).items():
        if key in adders:
            adders[key](value)


def _add_tensors(writer: Any, folder: Path, config: dict[str, Any], half: bool) -> None:
    """Norms stay in float32."""
    rotated_heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for file in sorted(folder.glob("*.safetensors")):
        for name, tensor in load_file(file).items():
            module = name.split(".")[-2]
            if heads := rotated_heads.get(module):
                # transformers rotates a head's two halves against each other, and llama.cpp neighbouring pairs.
                tensor = tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
            dtype = torch.float16 if half and tensor.ndim > 1 else torch.float32
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), tensor.to(dtype).numpy())


def _add_tokenizer(writer: Any, folder: Path, config: dict[str, Any]) -> None:
    tokenizer = read_json(folder / "tokenizer.json")
    splitter = tokenizer["pre_tokenizer"] or {}
    steps = tuple(step.get("type") for step in splitter.get("pretokenizers", [splitter]))
    if steps not in _PRE_TOKENIZERS:
        raise NotApplicable(f"{folder}: only GPT-2's and SmolLM's kinds of tokenizer can be written as GGUF here.")
    pieces = {token: (text, gguf.TokenType.NORMAL) for text, token in tokenizer["model"]["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        pieces[added["id"]] = (added["content"], kind)
    rows = [pieces.get(token, (f"[PAD{token}]", gguf.TokenType.UNUSED)) for token in range(config["vocab_size"])]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_PRE_TOKENIZERS[steps])
    writer.add_token_list([text for text, _ in rows])
    writer.add_token_types([kind for _, kind in rows])
    post_processor = tokenizer["post_processor"] or {}
    writer.add_add_bos_token(bool(post_processor.get("special_tokens")))
    # The merges, the chat template, and the first and end tokens.
    special = gguf.SpecialVocab(folder, load_merges=True)
    # llama.cpp stops at three kinds of token, and would run past an end token that only generation_config.json names.
    eos = special.special_token_ids.get("eos")
    other_ends = [token for token in end_tokens(folder, load_config(folder)) if token != eos]
    special.special_token_ids |= dict(zip(("eot", "eom"), other_ends, strict=False))
    special.add_to_gguf(writer, quiet=True)
