"""The config.json under which transformers computes what llama.cpp computes from a GGUF file."""

import math
from collections.abc import Callable
from typing import Any

from enginegate.modeling.gguf_folder.header import Header

Config = dict[str, Any]

ROPE_FACTORS = "rope_freqs.weight"
"""The tensor in which Llama 3 has a divisor for each rotary frequency."""
_DEFAULT_ROPE_BASE = 10000.0
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}
"""llama.cpp knows these models by their depth. They scale attention by another width than their heads'."""


def model_config(header: Header) -> Config:
    """Raises InputError for an architecture or a key that is not understood."""
    if header.architecture not in _ARCHITECTURES:
        raise header.refusal(f"the architecture {header.architecture} (it reads {', '.join(_ARCHITECTURES)})")
    config = _decoder(header)
    config |= _ARCHITECTURES[header.architecture](header, config)
    header.require("rope.dimension_count", int(config["head_dim"] * config.get("partial_rotary_factor", 1)))
    header.require_all_read()
    return config | {"dtype": _dtype(header), "quantization_config": {"quant_method": "gguf"}}


def _dtype(header: Header) -> str:
    """The precision for the control. llama.cpp holds its KV cache in float16, and rounds to a matrix's own type."""
    has_bfloat16 = any(tensor.kind == "BF16" for tensor in header.tensors.values())
    # Gemma's activations overflow float16. llama.cpp keeps them in float32, but the control would not.
    return "bfloat16" if has_bfloat16 or header.architecture.startswith("gemma") else "float16"


def _decoder(header: Header) -> Config:
    """What all the architectures share."""
    hidden = header.size("embedding_length")
    heads = header.size("attention.head_count")
    head_width = header.size("attention.key_length", hidden // heads)
    vocabulary = len(header.get("tokenizer.ggml.tokens"))
    header.require("attention.value_length", head_width)
    header.require("attention.causal", True)
    header.own("vocab_size", None)  # llama.cpp counts the tokens
    return {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": header.size("feed_forward_length", header.own("expert_feed_forward_length", 0)),
        "num_hidden_layers": header.size("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": header.size("attention.head_count_kv", heads),
        "head_dim": head_width,
        "max_position_embeddings": header.size("context_length"),
        "rms_norm_eps": header.own("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(header),
        "tie_word_embeddings": "output.weight" not in header.tensors,
    }


def _rope(header: Header) -> Config:
    context = header.size("context_length")
    base = {"rope_theta": header.own("rope.freq_base", _DEFAULT_ROPE_BASE)}
    kind = header.own("rope.scaling.type", "linear")
    older_factor = header.own("rope.scale_linear", 0.0)
    factor = header.own("rope.scaling.factor", older_factor) or 1.0
    original = header.own("rope.scaling.original_context_length", context)
    header.own("rope.scaling.finetuned", None)  # it changes nothing
    if "rope_factors_long.weight" in header.tensors:
        raise header.refusal("LongRoPE, whose factors llama.cpp chooses by the server's context size")
    if kind not in ("none", "linear", "yarn") or (kind == "yarn" and ROPE_FACTORS in header.tensors):
        raise header.refusal(f"{header.architecture}.rope.scaling.type = {kind}")
    if kind == "none":
        factor = 1.0
    if kind == "yarn":
        header.require("rope.scaling.yarn_beta_fast", 32.0)
        header.require("rope.scaling.yarn_beta_slow", 1.0)
        gain = (1 + 0.1 * math.log(factor)) * header.own("rope.scaling.attn_factor", 1.0)
        yarn = {"factor": factor, "original_max_position_embeddings": original, "attention_factor": gain}
        return base | {"rope_type": "yarn", **yarn}
    header.require("rope.scaling.attn_factor", 1.0)
    if ROPE_FACTORS in header.tensors:
        if header.architecture != "llama":
            raise header.refusal(f"the tensor {ROPE_FACTORS}")
        # Of transformers' kinds, only this one takes any divisors. With both lists alike, length plays no part.
        divisors = [factor * divisor for divisor in header.values(ROPE_FACTORS)]
        lists = {"short_factor": divisors, "long_factor": divisors}
        return base | {"rope_type": "longrope", "factor": 1.0, "original_max_position_embeddings": context, **lists}
    if factor != 1:
        return base | {"rope_type": "linear", "factor": factor}
    return base | {"rope_type": "default"}


def _llama(header: Header, config: Config) -> Config:
    """Mistral and Mixtral are of this architecture too. llama.cpp gives none of them a sliding window."""
    header.own("attention.sliding_window", None)
    experts = header.own("expert_count", 0)
    active = header.own("expert_used_count", 0)
    if experts:
        routing = {"num_local_experts": experts, "num_experts_per_tok": active}
        return {"model_type": "mixtral", "sliding_window": None, **routing}
    return {
        "model_type": "llama",
        "attention_bias": "blk.0.attn_q.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in header.tensors,
    }


def _qwen(header: Header, config: Config) -> Config:
    return {"model_type": header.architecture}


def _qwen3_moe(header: Header, config: Config) -> Config:
    active = header.size("expert_used_count")
    return {
        "model_type": "qwen3_moe",
        "num_experts": header.size("expert_count"),
        "num_experts_per_tok": active,
        "moe_intermediate_size": header.size("expert_feed_forward_length", config["intermediate_size"] // active),
        "norm_topk_prob": True,
    }


def _qwen3_5(header: Header, config: Config) -> Config:
    """Linear attention in most layers. For text, all three axes of its rotary embedding hold the same position."""
    value_heads = header.size("ssm.time_step_rank")
    share = header.size("rope.dimension_count") / config["head_dim"]
    sections = header.get(f"{header.architecture}.rope.dimension_sections")[:3]
    rope = {"partial_rotary_factor": share, "mrope_section": sections, "mrope_interleaved": True}
    return {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": config["num_hidden_layers"] - header.own("nextn_predict_layers", 0),
        "full_attention_interval": header.size("full_attention_interval", 4),
        "partial_rotary_factor": share,
        "rope_parameters": config["rope_parameters"] | rope,
        "linear_conv_kernel_dim": header.size("ssm.conv_kernel"),
        "linear_key_head_dim": header.size("ssm.state_size"),
        "linear_num_key_heads": header.size("ssm.group_count"),
        "linear_value_head_dim": header.size("ssm.inner_size") // value_heads,
        "linear_num_value_heads": value_heads,
    }


def _qwen3_5_moe(header: Header, config: Config) -> Config:
    return _qwen3_5(header, config) | {
        "model_type": "qwen3_5_moe_text",
        "num_experts": header.size("expert_count"),
        "num_experts_per_tok": header.size("expert_used_count"),
        "moe_intermediate_size": header.size("expert_feed_forward_length"),
        "shared_expert_intermediate_size": header.size("expert_shared_feed_forward_length"),
    }


def _phi3(header: Header, config: Config) -> Config:
    """llama.cpp turns this architecture's sliding window off."""
    header.own("attention.sliding_window", None)
    return {
        "model_type": "phi3",
        "sliding_window": None,
        "original_max_position_embeddings": config["max_position_embeddings"],
        "partial_rotary_factor": header.own("rope.dimension_count", config["head_dim"]) / config["head_dim"],
    }


def _gemma2(header: Header, config: Config) -> Config:
    header.require("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    return {
        "model_type": "gemma2",
        "query_pre_attn_scalar": _gemma_attention_width(header, config),
        "attn_logit_softcapping": header.own("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": header.own("final_logit_softcapping", 30.0),
        **_windows(header, config, header.own("attention.sliding_window", 4096), period=2),
    }


def _gemma3(header: Header, config: Config) -> Config:
    """The layers with a window have a base of their own, and no scaling."""
    windowed = {"rope_type": "default", "rope_theta": header.own("rope.freq_base_swa", _DEFAULT_ROPE_BASE)}
    return {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": _gemma_attention_width(header, config),
        "final_logit_softcapping": header.own("final_logit_softcapping", 0.0) or None,
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": windowed},
        **_windows(header, config, header.own("attention.sliding_window", 0), period=6),
    }


def _gpt_oss(header: Header, config: Config) -> Config:
    header.require("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    return {
        "model_type": "gpt_oss",
        "num_local_experts": header.size("expert_count"),
        "num_experts_per_tok": header.size("expert_used_count"),
        "intermediate_size": header.size("expert_feed_forward_length"),
        **_windows(header, config, header.own("attention.sliding_window"), period=2),
    }


def _gemma_attention_width(header: Header, config: Config) -> int:
    if config["num_hidden_layers"] == _GEMMA_27B_LAYERS[header.architecture]:
        return int(config["hidden_size"] // config["num_attention_heads"])
    return int(config["head_dim"])


def _windows(header: Header, config: Config, window: int, period: int) -> Config:
    """The last layer of each period sees the whole context. With a window of 0, they all do."""
    period = header.own("attention.sliding_window_pattern", period)
    if isinstance(period, bool) or period < 1:
        raise header.refusal(f"{header.architecture}.attention.sliding_window_pattern = {period}")
    layers = range(1, config["num_hidden_layers"] + 1)
    return {
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": ["sliding_attention" if window and layer % period else "full_attention" for layer in layers],
    }


_ARCHITECTURES: dict[str, Callable[[Header, Config], Config]] = {
    "llama": _llama,
    "qwen2": _qwen,
    "qwen3": _qwen,
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "phi3": _phi3,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gpt-oss": _gpt_oss,
}
"""By llama.cpp's names. Each gives what it adds to the shared keys, or changes in them."""
