"""Estimates of the memory that a case takes, in GB. They decide what may run at once, and never a verdict."""

from enginegate.plan.settings import DTYPE_BYTES, WEIGHT_BITS, Settings
from enginegate.plan.shape import Shape

WORKERS_GB = 3.0
"""Three idle workers: their libraries on the host, or their CUDA contexts on a GPU."""
_HEADROOM = 1.3


def engine_gb(shape: Shape, settings: Settings) -> float:
    """On each rank."""
    size = WEIGHT_BITS[settings.quant] / 8 if settings.quant else DTYPE_BYTES[settings.dtype]
    return _HEADROOM * shape.parameters * size / settings.ranks / 1e9


def build_gb(shape: Shape, settings: Settings) -> float:
    """A quantizer holds the model and a copy."""
    return 2 * shape.parameters * DTYPE_BYTES[settings.dtype] / 1e9


def case_gb(shape: Shape, settings: Settings, longest: int) -> float:
    """The engine, the build, and every model that judges it, with a sequence of `longest` tokens in flight."""
    judges = (4 + DTYPE_BYTES[settings.dtype]) * (2 if settings.quantized else 1)
    longest = min(longest, shape.positions or longest, settings.max_seq_len)
    # A few float32 copies of the logits and of one layer's attention scores, and the cache of a full batch.
    passing = 4 * 4 * longest * (shape.vocab + shape.heads * longest)
    cache = 4 * 2 * shape.layers * shape.hidden * shape.kv_heads // shape.heads * (longest + 1024)
    built = build_gb(shape, settings) * settings.quantized
    models = engine_gb(shape, settings) * settings.ranks + shape.parameters * judges / 1e9
    return WORKERS_GB + built + models + (2 * passing + 2 * cache) / 1e9
