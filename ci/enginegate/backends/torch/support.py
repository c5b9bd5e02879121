"""What the torch backend can do and needs. The planner reads this, so it does not import torch."""

from enginegate.plan.settings import Settings
from enginegate.plan.shape import Shape

INT4_GROUPS = (128, 64, 32)
_NO_PARALLEL_PLAN = ("gpt2", "gptj")


def unsupported(shape: Shape, settings: Settings) -> str | None:
    if settings.quant in ("w4a8_awq", "nvfp4"):
        return f"the torch backend has no {settings.quant} kernels"
    if settings.ranks > 1 and shape.family in _NO_PARALLEL_PLAN:
        return f"transformers cannot split {shape.family} models across ranks"
    if shape.kv_heads % settings.tp:
        return f"the torch backend does not copy {shape.kv_heads} KV heads to {settings.tp} ranks"
    if settings.ep not in (1, settings.tp):
        return "the torch backend needs EP to equal TP"
    if settings.quant and settings.tp > 1:
        return "the torch backend does not split quantized matrices; use PP"
    if settings.lora and settings.pp > 1:
        return "peft does not load adapters into pipeline stages; use TP"
    if settings.kv_cache and shape.family == "gptj":
        return "ModelOpt exports no KV cache scales for gptj models"
    if settings.quant == "int4_awq" and (shape.hidden % INT4_GROUPS[-1] or shape.intermediate % INT4_GROUPS[-1]):
        return f"INT4 needs layer widths that are multiples of {INT4_GROUPS[-1]}"
    return None


def packages(settings: Settings) -> tuple[str, ...]:
    return ("torch", "transformers", *(["nvidia-modelopt"] if settings.quantized else []))


def build_inputs(settings: Settings) -> dict[str, object]:
    # Ranks take their shards at load time, so every layout shares one checkpoint.
    names = ("dtype", "quant", "kv_cache", "calibration_samples") if settings.quantized else ("dtype",)
    return {name: getattr(settings, name) for name in names}
