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

CONFIGS: dict[str, dict[str, Any]] = {
    "llama": _DECODER,
    "phi": _DECODER | {"partial_rotary_factor": 0.5},
    "phi3": _DECODER | _LONG_ROPE,
    "phimoe": _DECODER | _EXPERTS,
    "mixtral": _DECODER | _EXPERTS | {"sliding_window": 96},
    "gpt2": _GPT,
    "gptj": _GPT | {"rotary_dim": 32},
    "glm": _DECODER | {"head_dim": 64},
}


def miniature_config(family: str) -> dict[str, Any]:
    """The content of a miniature's config.json."""
    if family not in CONFIGS:
        raise InputError(unknown("miniature", family, CONFIGS))
    return {"model_type": family, **CONFIGS[family]}
