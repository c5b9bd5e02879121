"""Where a case runs on a given machine, and estimates of the memory that it takes there.

The estimates are in GB. They decide what may run at once, and never a verdict. Only `needed_gb` has a case skipped.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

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
_TIGHT_SHARE_OF_MEMORY = 0.9
"""Where the machine has too few GPUs for that, `tp: auto` gives the weights up to this much."""
_LEAST_SPARE_SHARE = 0.05
_LEAST_SPARE_GB = 2.0
"""Beside its weights, a rank needs at least the smaller of these two for its context, buffers and activations."""
_REPORTED_SHARE = 0.93
"""A driver may report as little as this of the memory that a GPU is named for, as with an L4 or an L40S."""
_ROUGH_SIZE_ERROR = 3
"""A size that was counted from the config alone can be nearly this many times too high."""
_DESCRIBED_HOST_GB = 256
"""The host memory that a described machine is taken to have."""
_MOST_RESIDENT_GB = 64
"""Judges that would take more than this are taken to stream their layers."""
_STREAMED_LAYERS = 2
"""One is computed with while the next is read."""
WORKERS_GB = 3.0
"""Three idle workers: their libraries on the host, or their CUDA contexts on a GPU."""
_HEADROOM = 1.3
"""An engine is taken to need this multiple of the size of its weights."""
_VARIED_WIDTHS = ("gguf", "mixed")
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
    A case is skipped where its engine's weights cannot fit.
    """
    if reason := case.needs.unmet(machine):
        return Placement(no_gpu=reason, skip=reason)
    settings = case.settings
    # Beside a server that is already running there is only the reference, which needs no quantized kernels.
    computed_in = None if case.server and case.server.url else settings.quant
    min_sm = max(MIN_SM.get(settings.dtype, 0), MIN_SM.get(computed_in or "", 0))
    gpu_count = 1 if share_gpu else settings.ranks
    needs = _together(case.needs, kernels, gpu_count, min_sm)
    # A server, or an engine that the user built, may keep its weights anywhere.
    holds_weights = not case.server and not case.engine
    if reason := needs.unmet(machine) or _old_cuda(settings, needs, machine):
        if not runs_on_cpu or case.needs.gpu_count:
            return Placement(no_gpu=reason, skip=reason)
        return Placement(no_gpu=reason, skip=_too_large_for_host(case, machine, reason) if holds_weights else None)
    gpus = _for_each_rank(needs.suitable(machine), settings.ranks)
    each_gb = needed_gb(case, machine, len(set(gpus))) if holds_weights else 0
    if all(gpu.memory_gb >= each_gb for gpu in gpus):
        return Placement(gpus)
    needs |= Needs(gpus=len(set(gpus)), gpu_memory_gb=round(each_gb, 1))
    if reason := needs.unmet(machine):
        reason = reason.replace("; this ", f", for {_size(case)}; this ", 1)
        return Placement(no_gpu=reason, skip=reason)
    return Placement(_for_each_rank(needs.suitable(machine), settings.ranks))


def _for_each_rank(gpus: tuple[Gpu, ...], ranks: int) -> tuple[Gpu, ...]:
    if ranks > 1:
        # Only ranks that share GPUs can have slices here, and they must all take the same one.
        gpus = tuple(gpu for gpu in gpus if not gpu.is_slice) or gpus[:1]
    return tuple(gpus[rank % len(gpus)] for rank in range(ranks))


@functools.lru_cache(maxsize=256)
def _together(written: Needs, kernels: Needs, gpus: int, min_sm: int) -> Needs:
    return written | kernels | Needs(gpus=gpus, min_sm=min_sm)


def _old_cuda(settings: Settings, needs: Needs, machine: Machine) -> str | None:
    on_ada = settings.quant in ("fp8", "w4a8_awq") and any(gpu.sm == ADA_SM for gpu in needs.suitable(machine))
    if on_ada and machine.cuda < FP8_ON_ADA_CUDA:
        return f"needs CUDA 12.4 for FP8 on SM 89; this driver has {machine.cuda[0]}.{machine.cuda[1]}"
    return None


def _too_large_for_host(case: Case, machine: Machine, no_gpu: str) -> str | None:
    host_gb = _DESCRIBED_HOST_GB if machine.described else _host_gb()
    case_needs_gb = needed_gb(case, machine, 1)
    if case_needs_gb <= host_gb:
        return None
    return f"{no_gpu}, and on the CPU, {_size(case)} need {case_needs_gb:.0f} GB of the host's {host_gb:.0f} GB"


@functools.cache
def _host_gb() -> float:
    return float(psutil.virtual_memory().total + psutil.swap_memory().total) / 1e9


def _size(case: Case) -> str:
    return f"{case.shape.parameters / 1e9:.1f}B weights in {case.settings.quant or case.settings.dtype}"


def smallest_tp(shape: Shape, settings: Settings, machine: Machine) -> int | None:
    """The smallest legal split whose weights fit the machine's smallest GPU; without a GPU, just legal.

    It leaves room for a large KV cache, unless the machine has too few GPUs for that and enough for a tighter fit.
    """
    smallest_gb = min((gpu.memory_gb for gpu in machine.gpus), default=float("inf"))
    stage_gb = weights_gb(shape, settings) / settings.pp
    tight = None
    for tp in _legal_tps(shape, settings):
        share = stage_gb / tp / smallest_gb
        on_hand = tp * settings.pp <= len(machine.gpus)
        if tight and not on_hand:
            break
        if share <= WEIGHT_SHARE_OF_MEMORY:
            return tp
        if share <= _TIGHT_SHARE_OF_MEMORY and on_hand:
            tight = tp
    return tight


def _legal_tps(shape: Shape, settings: Settings) -> Iterator[int]:
    width = shape.heads or shape.hidden
    for tp in range(1, width + 1):
        if width % tp == 0 and not shape.impossible_layout(settings.replace(tp=tp)):
            yield tp


def weights_gb(shape: Shape, settings: Settings) -> float:
    """What the engine's weights take, on all its ranks together."""
    if shape.stored_bytes:
        return shape.stored_bytes / 1e9
    bytes_per_weight = WEIGHT_BITS[settings.quant] / 8 if settings.quant else DTYPE_BYTES[settings.dtype]
    return shape.parameters * bytes_per_weight / 1e9


def needed_gb(case: Case, machine: Machine, devices: int) -> float:
    """With less than this on each of so many devices, a case is skipped.

    A real machine skips only what surely cannot run. A described one asks for more, so that no case is routed to a
    machine that then skips it.
    """
    shape = case.shape
    if machine.described:
        return _least_gb(shape, case.settings, devices) / _REPORTED_SHARE
    doubt = _ROUGH_SIZE_ERROR if shape.rough_size and not shape.stored_bytes else 1
    return _least_gb(shape, case.settings, devices) / doubt


def _least_gb(shape: Shape, settings: Settings, devices: int) -> float:
    """A device's share of the weights, and the least that it needs beside them."""
    each_gb = weights_gb(shape, settings) / devices
    if not shape.stored_bytes and settings.quant in _VARIED_WIDTHS:
        each_gb /= 4  # their layers may have as few as two bits
    if not shape.stored_bytes and not shape.size:
        each_gb /= 2 * max(shape.experts, 1)  # the estimate from the dimensions can be that much too high
    return each_gb + min(each_gb * _LEAST_SPARE_SHARE, _LEAST_SPARE_GB)


def engine_gb(shape: Shape, settings: Settings) -> float:
    """The memory that the engine takes on each rank."""
    return _HEADROOM * weights_gb(shape, settings) / settings.ranks


def build_gb(shape: Shape, settings: Settings) -> float:
    """The memory that a build takes. A quantizer holds the model and a copy, and a quantized checkpoint needs none."""
    if shape.quantized:
        return 0.0
    return 2 * shape.parameters * DTYPE_BYTES[settings.dtype] / 1e9


def case_gb(shape: Shape, settings: Settings, longest: int) -> float:
    """The engine, the build, and every model that judges it, with a sequence of `longest` tokens in flight."""
    building_gb = build_gb(shape, settings) if settings.quantized else 0.0
    models_gb = engine_gb(shape, settings) * settings.ranks + judges_gb(shape, settings)
    return WORKERS_GB + building_gb + models_gb + 2 * _in_flight_bytes(shape, settings, longest) / 1e9


def judges_gb(shape: Shape, settings: Settings) -> float:
    """The weights that the reference and its controls hold at once."""
    bytes_per_weight = _FLOAT32_BYTES + DTYPE_BYTES[settings.dtype]
    models = 2 if settings.quantized else 1  # the checkpoint, and the original that it was made from
    resident_gb = models * shape.parameters * bytes_per_weight / 1e9
    if resident_gb <= _MOST_RESIDENT_GB:
        return resident_gb
    largest_part = max(shape.parameters / shape.layers, shape.vocab * shape.hidden)
    return min(resident_gb, _STREAMED_LAYERS * largest_part * _FLOAT32_BYTES / 1e9)


def _in_flight_bytes(shape: Shape, settings: Settings, longest: int) -> int:
    """A few float32 copies of the logits and of one layer's attention scores, and the cache of a full batch."""
    longest = min(longest, shape.positions or longest, settings.max_seq_len)
    logits = longest * shape.vocab
    attention_scores = shape.heads * longest * longest
    activation_bytes = _ACTIVATION_COPIES * _FLOAT32_BYTES * (logits + attention_scores)
    # Each layer caches a key and a value.
    cache_bytes_per_token = _FLOAT32_BYTES * 2 * shape.layers * shape.kv_width
    return activation_bytes + cache_bytes_per_token * (longest + _REST_OF_BATCH_TOKENS)
