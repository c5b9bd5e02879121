"""The configurations of the miniature models, one for each architecture that the suites cover.

Heads are 64 wide, as TensorRT-LLM's kernels require. Every width splits in two and still fills INT4's groups.
"""

from typing import Any

from enginegate.errors import InputError, unknown

VOCAB = 1024
SPECIAL_TOKENS = ("<|pad|>", "<|begin|>", "<|end|>", "<|user|>", "<|assistant|>", "<|turn|>")

_TOKENS = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = _TOKENS | {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 256}
_GPT = _TOKENS | {"n_embd": 256, "n_inner": 512, "n_layer": 4, "n_head": 4, "n_positions": 1024}
_LONG_ROPE = {
    "original_max_position_embeddings": 192,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1 + step / 100 for step in range(32)],
        "long_factor": [1 + step / 8 for step in range(32)],
    },
}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 256, "norm_topk_prob": True}
_LATENT_ATTENTION = {
    "num_key_value_heads": 4,
    "q_lora_rank": 256,
    "kv_lora_rank": 256,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 64,
    "v_head_dim": 64,
}
_DEEPSEEK = (
    _DECODER
    | _LATENT_ATTENTION
    | _ROUTED
    | {"n_routed_experts": 8, "n_shared_experts": 1, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
)
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
_DEEPSEEK_YARN = {"rope_scaling": _YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}}
# With few heads, many tokens would score exactly 0, and no choice among those is the right one.
_SPARSE_ATTENTION = {"index_topk": 96, "index_n_heads": 32, "index_head_dim": 64}
_WINDOWED = {"head_dim": 64, "sliding_window": 96, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA3 = {
    "text_config": _DECODER | _WINDOWED | {"query_pre_attn_scalar": 64, "tie_word_embeddings": False},
    "vision_config": {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 28,
        "patch_size": 14,
    },
    "mm_tokens_per_image": 4,
    "image_token_index": VOCAB,
    "tie_word_embeddings": False,
}
_MAMBA = {
    "hybrid_override_pattern": "M*M-",
    "head_dim": 64,
    "mamba_num_heads": 8,
    "mamba_head_dim": 64,
    "n_groups": 2,
    "ssm_state_size": 16,
    "chunk_size": 16,
}
_LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}

CONFIGS: dict[str, dict[str, Any]] = {
    "llama": _DECODER,
    "phi": _DECODER | {"partial_rotary_factor": 0.5},
    "phi3": _DECODER | _LONG_ROPE,
    "phimoe": _DECODER | _EXPERTS,
    "mixtral": _DECODER | _EXPERTS | {"sliding_window": 96},
    "gpt2": _GPT,
    "gptj": _GPT | {"rotary_dim": 32},
    "glm": _DECODER | {"head_dim": 64},
    "qwen3": _DECODER | {"head_dim": 64},
    "qwen3_moe": _DECODER | _ROUTED | {"head_dim": 64, "num_experts": 4},
    "qwen3_next": _DECODER | _LINEAR_ATTENTION | _ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 256},
    "deepseek_v3": _DEEPSEEK | _DEEPSEEK_YARN,
    "deepseek_v32": _DEEPSEEK | _SPARSE_ATTENTION,
    "gpt_oss": _DECODER | _EXPERTS | _WINDOWED | {"rope_scaling": _YARN},
    "gemma3": _GEMMA3,
    "nemotron_h": _DECODER | _MAMBA,
    "lfm2": _DECODER | {"layer_types": ["conv", "full_attention"] * 2, "block_auto_adjust_ff_dim": False},
}

_DEEP = _DECODER | _ROUTED | {"num_hidden_layers": 48, "hidden_size": 128, "intermediate_size": 256}
_DEEP_QWEN3 = {"head_dim": 64, "num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
_DEEP_DEEPSEEK = {
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "n_routed_experts": 64,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 32,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 3,
}

DEEP_CONFIGS: dict[str, dict[str, Any]] = {
    "deep_qwen3_moe": {"model_type": "qwen3_moe"} | _DEEP | _DEEP_QWEN3,
    "deep_deepseek_v3": {"model_type": "deepseek_v3"} | _DEEP | _LATENT_ATTENTION | _DEEP_DEEPSEEK,
}
"""Narrow models with as many layers and routing choices as real ones, in which rounding flips many routes.

They are slow, and their experts are too narrow for INT4's groups, so they are not among the families of `CONFIGS`.
"""


def miniature_config(family: str) -> dict[str, Any]:
    """The content of a miniature's config.json."""
    if family in DEEP_CONFIGS:
        return dict(DEEP_CONFIGS[family])
    if family not in CONFIGS:
        raise InputError(unknown("miniature", family, [*CONFIGS, *DEEP_CONFIGS]))
    return {"model_type": family, **CONFIGS[family]}
