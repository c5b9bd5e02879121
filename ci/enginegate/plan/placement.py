"""Where a case runs on a given machine, and estimates of the memory that it takes there.

The estimates are in GB. They decide what may run at once, and never a verdict.
"""

import functools
from dataclasses import dataclass

from enginegate.plan.case import Case
from enginegate.plan.machine import NO_NEEDS, Gpu, Machine, Needs
from enginegate.plan.settings import DTYPE_BYTES, WEIGHT_BITS, Settings
from enginegate.plan.shape import Shape

MIN_SM = {"bfloat16": 80, "fp8": 89, "w4a8_awq": 89, "nvfp4": 100}
"""The first compute capability with kernels for each setting."""
ADA_SM = 89
FP8_ON_ADA_CUDA = (12, 4)
"""The first CUDA that runs FP8 on Ada GPUs."""
WEIGHT_SHARE_OF_MEMORY = 0.6
"""`tp: auto` leaves the rest of each GPU to the KV cache and activations."""
WORKERS_GB = 3.0
"""Three idle workers: their libraries on the host, or their CUDA contexts on a GPU."""
_HEADROOM = 1.3
"""An engine is taken to need this multiple of the size of its weights."""
_FLOAT32_BYTES = DTYPE_BYTES["float32"]
_ACTIVATION_COPIES = 4
"""How many copies of the logits, and of one layer's attention scores, are taken to exist at once."""
_REST_OF_BATCH_TOKENS = 1024
"""The tokens that a full batch is taken to hold in the KV cache beside its longest sequence."""


@dataclass(frozen=True)
class Placement:
    """Where a case runs: on GPUs, on the CPU, or not at all."""

    gpus: tuple[Gpu, ...] = ()
    """One for each rank; none on the CPU."""
    no_gpu: str | None = None
    """Why the case is not on a GPU."""
    skip: str | None = None
    """Why the case cannot run on this machine."""

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    @property
    def shared(self) -> bool:
        """Whether several ranks are on one GPU."""
        return len(set(self.gpus)) < len(self.gpus)


def place(
    case: Case, machine: Machine, *, runs_on_cpu: bool, share_gpu: bool = False, kernels: Needs = NO_NEEDS
) -> Placement:
    """Choose the GPUs of a case.

    Needs that the user wrote are binding. Those that the settings imply only decide between GPU and CPU.
    """
    if reason := case.needs.unmet(machine):
        return Placement(no_gpu=reason, skip=reason)
    settings = case.settings
    min_sm = max(MIN_SM.get(settings.dtype, 0), MIN_SM.get(settings.quant or "", 0))
    gpu_count = 1 if share_gpu else settings.ranks
    needs = _together(case.needs, kernels, gpu_count, min_sm)
    if reason := needs.unmet(machine) or _old_cuda(settings, needs, machine):
        if runs_on_cpu and not case.needs.gpu_count:
            return Placement(no_gpu=reason)
        return Placement(no_gpu=reason, skip=reason)
    gpus = needs.suitable(machine)
    if settings.ranks > 1:
        # Only ranks that share GPUs can have slices here, and they must all take the same one.
        gpus = tuple(gpu for gpu in gpus if not gpu.is_slice) or gpus[:1]
    return Placement(tuple(gpus[rank % len(gpus)] for rank in range(settings.ranks)))


@functools.lru_cache(maxsize=256)
def _together(written: Needs, kernels: Needs, gpus: int, min_sm: int) -> Needs:
    return written | kernels | Needs(gpus=gpus, min_sm=min_sm)


def _old_cuda(settings: Settings, needs: Needs, machine: Machine) -> str | None:
    on_ada = settings.quant in ("fp8", "w4a8_awq") and any(gpu.sm == ADA_SM for gpu in needs.suitable(machine))
    if on_ada and machine.cuda < FP8_ON_ADA_CUDA:
        return f"needs CUDA 12.4 for FP8 on SM 89; this driver has {machine.cuda[0]}.{machine.cuda[1]}"
    return None


def smallest_tp(shape: Shape, settings: Settings, machine: Machine) -> int | None:
    """The smallest legal split whose weights fit the machine's smallest GPU; without a GPU, just legal."""
    weight_bytes = shape.parameters * _bytes_per_weight(settings)
    smallest_gb = min((gpu.memory_gb for gpu in machine.gpus), default=float("inf"))
    room = smallest_gb * 1e9 * WEIGHT_SHARE_OF_MEMORY
    for tp in range(1, (shape.heads or shape.hidden) + 1):
        fits = weight_bytes / (tp * settings.pp) <= room
        if fits and not shape.impossible(settings.replace(tp=tp)):
            return tp
    return None


def engine_gb(shape: Shape, settings: Settings) -> float:
    """The memory that the engine takes on each rank."""
    return _HEADROOM * shape.parameters * _bytes_per_weight(settings) / settings.ranks / 1e9


def build_gb(shape: Shape, settings: Settings) -> float:
    """The memory that a build takes. A quantizer holds the model and a copy."""
    return 2 * shape.parameters * DTYPE_BYTES[settings.dtype] / 1e9


def case_gb(shape: Shape, settings: Settings, longest: int) -> float:
    """The engine, the build, and every model that judges it, with a sequence of `longest` tokens in flight."""
    judge_bytes_per_weight = _FLOAT32_BYTES + DTYPE_BYTES[settings.dtype]
    building_gb = 0.0
    if settings.quantized:
        judge_bytes_per_weight *= 2
        building_gb = build_gb(shape, settings)
    models_gb = engine_gb(shape, settings) * settings.ranks + shape.parameters * judge_bytes_per_weight / 1e9
    return WORKERS_GB + building_gb + models_gb + 2 * _in_flight_bytes(shape, settings, longest) / 1e9


def _in_flight_bytes(shape: Shape, settings: Settings, longest: int) -> int:
    """A few float32 copies of the logits and of one layer's attention scores, and the cache of a full batch."""
    longest = min(longest, shape.positions or longest, settings.max_seq_len)
    logits = longest * shape.vocab
    attention_scores = shape.heads * longest * longest
    activation_bytes = _ACTIVATION_COPIES * _FLOAT32_BYTES * (logits + attention_scores)
    # Each layer caches a key and a value.
    cache_bytes_per_token = _FLOAT32_BYTES * 2 * shape.layers * shape.kv_width
    return activation_bytes + cache_bytes_per_token * (longest + _REST_OF_BATCH_TOKENS)


def _bytes_per_weight(settings: Settings) -> float:
    if settings.quant:
        return WEIGHT_BITS[settings.quant] / 8
    return DTYPE_BYTES[settings.dtype]
