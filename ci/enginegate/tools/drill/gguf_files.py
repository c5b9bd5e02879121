"""Writes a model as the GGUF file that llama.cpp serves. conda-forge's llama.cpp ships no converter."""

import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors.torch import load_file
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from enginegate.artifacts.model_files import read_json
from enginegate.errors import NotApplicable, SetupError
from enginegate.modeling.conversion.generation import stated_settings
from enginegate.modeling.gguf_folder.tensors import name_in_file
from enginegate.modeling.loading import end_tokens, load_config

FILE = "model.gguf"
_ARCHITECTURES = {
    **{family: family for family in ("llama", "qwen2", "qwen3", "phi3", "gemma2")},
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
    "gpt_oss": "gpt-oss",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
}
"""llama.cpp's name for each `model_type`."""
_KEPT_WIDE = re.compile("ffn_gate_inp|ssm_conv1d")
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(.*)")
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
    config = load_config(folder)
    if config.model_type not in _ARCHITECTURES:
        raise NotApplicable(f"{folder}: only these models can be written as GGUF here: {', '.join(_ARCHITECTURES)}.")
    if getattr(config, "sliding_window", None) and not config.model_type.startswith(("gemma", "gpt_oss")):
        raise NotApplicable(f"{folder}: llama.cpp would not apply this model's sliding window.")
    writer = gguf.GGUFWriter(target, _ARCHITECTURES[config.model_type])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16 if half else gguf.LlamaFileType.ALL_F32)
    _add_sizes(writer, config)
    _add_rope(writer, folder, config)
    _add_tokenizer(writer, folder, config.vocab_size)
    _add_sampling_defaults(writer, folder)
    _add_tensors(writer, folder, config, half)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _head_width(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _add_sizes(writer: Any, config: Any) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_width(config))
    writer.add_value_length(_head_width(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    optional = {
        "intermediate_size": writer.add_feed_forward_length,
        "moe_intermediate_size": writer.add_expert_feed_forward_length,
        "shared_expert_intermediate_size": writer.add_expert_shared_feed_forward_length,
        "num_experts": writer.add_expert_count,
        "sliding_window": writer.add_sliding_window,
        "attn_logit_softcapping": writer.add_attn_logit_softcapping,
        "final_logit_softcapping": writer.add_final_logit_softcapping,
        "num_experts_per_tok": writer.add_expert_used_count,
    }
    for key, add in optional.items():
        if value := getattr(config, key, None):
            add(value)
    if config.model_type == "gpt_oss":
        writer.add_expert_feed_forward_length(config.intermediate_size)
    if "linear_attention" in getattr(config, "layer_types", ()):
        writer.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
        writer.add_rope_dimension_sections([*config.rope_parameters["mrope_section"], 0])
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)


def _add_rope(writer: Any, folder: Path, config: Any) -> None:
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    kind = rope["rope_type"]
    writer.add_rope_freq_base(float(rope["rope_theta"]))
    writer.add_rope_dimension_count(int(_head_width(config) * rope.get("partial_rotary_factor", 1)))
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
        if kind == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    elif kind == "llama3":
        scaled, _ = ROPE_INIT_FUNCTIONS[kind](config)
        plain = rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
        writer.add_tensor("rope_freqs.weight", (plain / scaled).numpy())
    elif kind != "default":
        raise NotApplicable(f"{folder}: {kind} RoPE cannot be written as GGUF here.")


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


def _add_tensors(writer: Any, folder: Path, config: Any, half: bool) -> None:
    """Norms, biases, routers and convolutions stay in float32."""
    (architecture,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == writer.arch)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, tensor in _tensors(folder):
        if writer.arch == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            # transformers rotates a head's two halves against each other, and llama.cpp neighbouring pairs.
            tensor = tensor.unflatten(0, (-1, 2, _head_width(config) // 2)).transpose(1, 2).flatten(0, 2)
        if ".linear_attn." in name:
            tensor = _linear_attention(name, tensor, config)
        elif writer.arch.startswith(("gemma", "qwen35")) and name.endswith("norm.weight"):
            tensor = tensor.float() + 1
        stored_name = str(name_in_file(names, name))
        is_matrix = tensor.ndim > 1 and name.endswith(".weight") and not _KEPT_WIDE.search(stored_name)
        writer.add_tensor(
            stored_name, tensor.to(torch.float16 if half and is_matrix else torch.float32).contiguous().numpy()
        )


def _linear_attention(name: str, tensor: torch.Tensor, config: Any) -> torch.Tensor:
    """llama.cpp takes the value heads in another order, and the decay itself where transformers has its logarithm."""
    if name.endswith("norm.weight"):
        return tensor
    heads = config.linear_num_value_heads
    order = torch.arange(heads).view(config.linear_num_key_heads, -1).T.flatten()
    if name.endswith(("A_log", "dt_bias", "in_proj_a.weight", "in_proj_b.weight")):
        return -tensor[order].exp() if name.endswith("A_log") else tensor[order]
    order = torch.arange(heads * config.linear_value_head_dim).view(heads, -1)[order].flatten()
    if name.endswith("out_proj.weight"):
        return tensor[:, order]
    start = len(tensor) - len(order)
    return torch.cat((tensor[:start], tensor[start + order])).squeeze(1)


def _tensors(folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """The checkpoint's tensors, with one stack of (experts, outputs, inputs) for each matrix of a layer's experts."""
    stacks: dict[str, dict[int, torch.Tensor]] = {}
    for file in sorted(folder.glob("*.safetensors")):
        for name, tensor in load_file(file).items():
            if expert := _EXPERT.fullmatch(name):
                stacks.setdefault(f"{expert[1]}.{expert[3]}", {})[int(expert[2])] = tensor
            elif ".experts." in name:
                yield from _gpt_oss_experts(name, tensor)
            else:
                yield name, tensor
    for name, experts in stacks.items():
        yield name, torch.stack([experts[number] for number in sorted(experts)])


def _gpt_oss_experts(name: str, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    if name.endswith("_bias"):
        name = name.replace("_bias", ".bias")
    else:
        name += ".weight"
        tensor = tensor.transpose(1, 2)
    if "gate_up" in name:
        yield name.replace("gate_up", "gate"), tensor[:, 0::2]
        yield name.replace("gate_up", "up"), tensor[:, 1::2]
    else:
        yield name, tensor


def _add_tokenizer(writer: Any, folder: Path, vocabulary: int) -> None:
    tokenizer = read_json(folder / "tokenizer.json")
    splitter = tokenizer["pre_tokenizer"] or {}
    steps = tuple(step.get("type") for step in splitter.get("pretokenizers", [splitter]))
    if steps not in _PRE_TOKENIZERS:
        raise NotApplicable(f"{folder}: only GPT-2's and SmolLM's kinds of tokenizer can be written as GGUF here.")
    pieces = {token: (text, gguf.TokenType.NORMAL) for text, token in tokenizer["model"]["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        pieces[added["id"]] = (added["content"], kind)
    rows = [pieces.get(token, (f"[PAD{token}]", gguf.TokenType.UNUSED)) for token in range(vocabulary)]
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
