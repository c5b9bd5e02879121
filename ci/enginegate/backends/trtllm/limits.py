"""What each line and runtime of TensorRT-LLM cannot do."""

from collections.abc import Mapping

from enginegate.backends.trtllm.building import AWQ_GROUP
from enginegate.backends.trtllm.line import Line, LlmRuntime, runtime_of
from enginegate.backends.trtllm.lora import FAMILIES_WITHOUT_LORA
from enginegate.contract import BLOCK_TOKENS, Ability
from enginegate.plan.machine import Needs
from enginegate.plan.settings import Settings
from enginegate.plan.shape import Shape

# Families that are known not to load. Any other is tried, and TensorRT-LLM says if it has no such architecture.
_NO_ENGINE = ("glm", "gpt_neox")
_NO_PYTORCH = (*_NO_ENGINE, "chatglm", "gpt2", "gptj", "phi", "phi3small", "phimoe", "skywork")
_HEAD_SIZES = (32, 48, 64, 80, 96, 104, 112, 128, 144, 160, 192, 224, 256)
_PLAIN_HEADS = ("llama", "mixtral", "phi", "phi3", "gpt2", "gptj")
_BUILD_SETTINGS = ("gemm_plugin", "attention_plugin", "context_fmha", "build_workers")
"""What only `trtllm-build` takes."""

_EVERYWHERE: dict[Ability, str] = {
    "full scores": "TensorRT-LLM gives no raw logits for beams, or for a request that steers them",
    "weights-only twin": "TensorRT-LLM runs a checkpoint only as it was quantized",
}
_RUNNER_LACKS: tuple[Ability, ...] = (
    "stop strings",
    "logit bias",
    "processors",
    "guides",
    "prompt tuning",
    "reuse counts",
    "async",
    "statistics",
    "saving",
)
LACKS: Mapping[LlmRuntime, Mapping[Ability, str]] = {
    "engine": _EVERYWHERE,
    "runner": _EVERYWHERE | dict.fromkeys(_RUNNER_LACKS, "an engine with no attention plugin runs on ModelRunner"),
    "pytorch": _EVERYWHERE
    | {"prompt tuning": "the PyTorch runtime takes no prompt adapters", "saving": "the PyTorch runtime has no engine"},
}


def unsupported(line: Line, shape: Shape, settings: Settings) -> str | None:
    """Why this line cannot run such an engine, if it cannot."""
    if runtime_of(line, settings) == "pytorch":
        reason = _on_pytorch(line, shape, settings)
    else:
        reason = _on_engine(line, shape, settings)
    if reason:
        return reason
    if settings.dtype == "float32":
        return "TensorRT-LLM is for float16 and bfloat16; it computes float32 with fewer bits"
    if settings.attention != "fused":
        return "TensorRT-LLM has no eager attention; engines have the attention_plugin and context_fmha axes"
    if shape.family in _PLAIN_HEADS and shape.hidden // shape.heads not in _HEAD_SIZES:
        return f"TensorRT-LLM has no attention kernel for heads of {shape.hidden // shape.heads}"
    group = AWQ_GROUP * settings.tp
    if settings.quant in ("int4_awq", "w4a8_awq") and (shape.hidden % group or shape.intermediate % group):
        return f"AWQ at TP {settings.tp} needs layer widths that are multiples of {group}"
    if settings.lora and shape.family in FAMILIES_WITHOUT_LORA:
        return f"TensorRT-LLM does not map the adapters of {shape.family} models"
    if settings.prefill_chunk % BLOCK_TOKENS:
        return f"TensorRT-LLM's prefill chunks are whole blocks of {BLOCK_TOKENS} tokens"
    return None


def _on_pytorch(line: Line, shape: Shape, settings: Settings) -> str | None:
    where = "TensorRT-LLM's PyTorch runtime" if line == "1.2" else f"TensorRT-LLM {line}"
    if shape.family in _NO_PYTORCH:
        return f"{where} does not support the {shape.family} family"
    if axes := settings.changed(*_BUILD_SETTINGS, "embedding"):
        return f"{where} builds no engine, so it has no {', '.join(axes)}"
    if settings.quant in ("int8_wo", "int8_sq"):
        return f"{where} has no INT8 kernels"
    return None


def _on_engine(line: Line, shape: Shape, settings: Settings) -> str | None:
    if shape.family in _NO_ENGINE:
        return f"TensorRT-LLM {line} has no converter for the {shape.family} family"
    if settings.context_fmha != "off" and not settings.attention_plugin:
        return "context FMHA needs the attention plugin"
    if not settings.attention_plugin and (settings.lora or settings.kv_cache):
        return "adapters and an FP8 KV cache need the attention plugin"
    if settings.prefill_chunk and settings.context_fmha == "off":
        return "chunked prefill needs context FMHA"
    if settings.quantized and (settings.ep > 1 or settings.embedding != "auto"):
        return "quantize_and_export splits neither experts nor the embedding as asked"
    if settings.build_workers > settings.ranks:
        return "trtllm-build has one engine for each worker to build, and there are fewer ranks"
    return None


def needs(runtime: LlmRuntime, settings: Settings) -> Needs:
    """The generations of GPU for which a runtime has the kernels that these settings need."""
    if runtime == "pytorch":
        return Needs(min_sm=80, max_sm=119 if settings.quant in ("int4_awq", "w4a8_awq") else None)
    has_integers = settings.quant in ("int8_wo", "int8_sq", "int4_awq", "w4a8_awq")
    return Needs(min_sm=80, max_sm=99 if has_integers else 102)
