"""The settings that a trtllm-serve options file fixes."""

from collections.abc import Mapping
from typing import Any

from enginegate.errors import InputError

_SETTINGS = {
    "tensor_parallel_size": "tp",
    "pipeline_parallel_size": "pp",
    "moe_expert_parallel_size": "ep",
    "max_batch_size": "max_batch_size",
    "max_seq_len": "max_seq_len",
    "max_beam_width": "beams",
    "dtype": "dtype",
}
_SERVE_NUM_TOKENS = 8192


def settings_in(options: Mapping[str, Any]) -> dict[str, Any]:
    for name in ("kv_cache_config", "lora_config", "extended_runtime_perf_knob_config", "model_kwargs"):
        if not isinstance(options.get(name) or {}, dict):
            raise InputError(f"--engine-options: {name} should be a mapping, not {options[name]!r}.")
    if options.get("backend", "pytorch") not in ("pytorch", "tensorrt", "trt"):
        raise InputError(
            f"--engine-options: the {options['backend']} backend is not supported; pytorch and tensorrt are."
        )
    require_whole_contexts(options.get("context_parallel_size"), "--engine-options")
    settings = {
        ours: options[theirs] for theirs, ours in _SETTINGS.items() if options.get(theirs) not in (None, "auto")
    }
    if dtype := dtype_in(options.get("model_kwargs") or {}):
        settings["dtype"] = dtype
    cache = options.get("kv_cache_config") or {}
    if cache.get("dtype", "auto") != "auto":
        settings["kv_cache"] = cache["dtype"]
    if "enable_block_reuse" in cache:
        settings["block_reuse"] = cache["enable_block_reuse"]
    if options.get("enable_chunked_prefill"):
        settings["prefill_chunk"] = options.get("max_num_tokens") or _SERVE_NUM_TOKENS
    elif options.get("max_num_tokens"):
        settings["max_input_len"] = options["max_num_tokens"]
    if slots := (options.get("lora_config") or {}).get("max_loras"):
        settings["adapter_slots"] = slots
    return settings


def dtype_in(config: Mapping[str, Any]) -> str | None:
    """Of a config.json, or of the `model_kwargs` that override one. transformers renamed the key."""
    return config.get("dtype") or config.get("torch_dtype")


def require_whole_contexts(context_parallel_size: object, origin: str) -> None:
    """A case has a rank for each share of TP and PP, and no more."""
    if context_parallel_size not in (None, 1):
        raise InputError(
            f"{origin}: a context_parallel_size of {context_parallel_size} is not supported. "
            "Start trtllm-serve with it, and qualify that with --backend openai."
        )
