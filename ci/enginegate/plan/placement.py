"""Where a case runs on a given machine, and estimates of the memory that it takes there.

The estimates are in GB. They decide what may run at once, and never a verdict.
"""

import functools
from dataclasses import dataclass

from enginegate.plan.case import Case
from enginegate.plan.machine import NO_NEEDS, Gpu, Machine, Needs
from enginegate.plan.settings import DTYPE_BYTES, WEIGHT_BITS, Settings
from enginegate.plan.shape import Shape

# The first compute capability with kernels for each setting.
MIN_SM = {"bfloat16": 80, "fp8": 89, "w4a8_awq": 89, "nvfp4": 100}
FP8_ON_ADA_CUDA = (12, 4)
WEIGHT_SHARE_OF_MEMORY = 0.6
"""`tp: auto` leaves the rest of each GPU to the KV cache and activations."""


@dataclass(frozen=True)
class Placement:
    gpus: tuple[Gpu, ...] = ()
    """One for each rank; none on the CPU."""
    no_gpu: str | None = None
    """Why the case is not on a GPU."""
    skip: str | None = None

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"


def place(
    case: Case, machine: Machine, *, runs_on_cpu: bool, share_gpu: bool = False, kernels: Needs = NO_NEEDS
) -> Placement:
    """Needs that the user wrote are binding. Those that the settings imply only decide between GPU and CPU."""
    if reason := case.needs.unmet(machine):
        return Placement(no_gpu=reason, skip=reason)
    settings = case.settings
    min_sm = max(MIN_SM.get(settings.dtype, 0), MIN_SM.get(settings.quant or "", 0))
    needs = _together(case.needs, kernels, 1 if share_gpu else settings.ranks, min_sm)
    if reason := needs.unmet(machine) or _old_cuda(settings, needs, machine):
        return Placement(no_gpu=reason, skip=None if runs_on_cpu and not case.needs.gpu_count else reason)
    gpus = needs.suitable(machine)
    return Placement(tuple(gpus[rank % len(gpus)] for rank in range(settings.ranks)))


@functools.lru_cache(maxsize=256)
def _together(written: Needs, kernels: Needs, gpus: int, min_sm: int) -> Needs:
    return written | kernels | Needs(gpus=gpus, min_sm=min_sm)


def _old_cuda(settings: Settings, needs: Needs, machine: Machine) -> str | None:
    on_ada = settings.quant in ("fp8", "w4a8_awq") and any(gpu.sm == 89 for gpu in needs.suitable(machine))
    if on_ada and machine.cuda < FP8_ON_ADA_CUDA:
        return f"needs CUDA 12.4 for FP8 on SM 89; this driver has {machine.cuda[0]}.{machine.cuda[1]}"
    return None


def smallest_tp(shape: Shape, settings: Settings, machine: Machine) -> int | None:
    """The smallest legal split whose weights fit the machine's smallest GPU; without a GPU, just legal."""
    size = WEIGHT_BITS[settings.quant] / 8 if settings.quant else DTYPE_BYTES[settings.dtype]
    room = min((gpu.memory_gb for gpu in machine.gpus), default=float("inf")) * 1e9 * WEIGHT_SHARE_OF_MEMORY
    for tp in range(1, shape.heads + 1):
        if shape.parameters * size / (tp * settings.pp) <= room and not shape.impossible(settings.replace(tp=tp)):
            return tp
    return None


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
