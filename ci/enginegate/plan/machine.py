"""What hardware a machine has, and what a case needs of it.

A machine is either read through NVML, with no CUDA context, or described by name for planning on a laptop.
"""

import contextlib
import importlib.metadata
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pynvml
from pydantic import NonNegativeFloat

from enginegate.errors import InputError, unknown
from enginegate.plan.records import Record
from enginegate.plan.settings import Count

_KNOWN_GPUS = {
    "a10": (86, 24),
    "a100": (80, 80),
    "l4": (89, 24),
    "l40s": (89, 48),
    "h20": (90, 96),
    "h100": (90, 80),
    "h200": (90, 141),
    "b200": (100, 180),
    "b300": (103, 288),
}
"""Each one's compute capability, and its memory in GiB as NVIDIA names it."""
_DESCRIPTION = re.compile(
    r"(?:(?P<count>[1-9]\d{0,2})\s*x?\s*)?"
    r"(?P<name>[a-z]+\d+[a-z]?)s?"
    r"(?:\s*[:-]\s*(?P<memory>\d{1,4})\s*gi?b)?"
)
_RECENT_CUDA = (13, 0)
"""The version that a described machine's driver is taken to have."""


@dataclass(frozen=True)
class Gpu:
    """One GPU, or one MIG slice of a GPU."""

    uuid: str
    name: str
    memory_gb: float
    sm: int
    """The compute capability, such as 89 for 8.9."""


@dataclass(frozen=True)
class Machine:
    """The GPUs that a run may use, and their driver."""

    gpus: tuple[Gpu, ...] = ()
    driver: str = ""
    cuda: tuple[int, int] = (0, 0)
    described: bool = False
    """Not this machine, so its packages are taken to be installed."""

    @classmethod
    def detect(cls) -> "Machine":
        """This machine, with the GPUs that CUDA_VISIBLE_DEVICES allows."""
        with _nvml() as available:
            if not available:
                return cls()
            # NVML gives 12.4 as 12040.
            major, rest = divmod(pynvml.nvmlSystemGetCudaDriverVersion(), 1000)
            handles = _visible_handles(os.environ.get("CUDA_VISIBLE_DEVICES"))
            gpus = tuple(_read_gpu(handle) for handle in handles)
            return cls(gpus, pynvml.nvmlSystemGetDriverVersion(), (major, rest // 10))


class Needs(Record):
    """The GPUs and Python packages that a machine must have. Without them, the case or step is skipped."""

    gpus: Count = 0
    gpu_memory_gb: NonNegativeFloat = 0
    min_sm: Count = 0
    max_sm: Count | None = None
    packages: tuple[str, ...] = ()

    def __or__(self, other: "Needs") -> "Needs":
        """The needs of both together."""
        if other is NO_NEEDS or other == NO_NEEDS:
            return self
        return Needs(
            gpus=max(self.gpus, other.gpus),
            gpu_memory_gb=max(self.gpu_memory_gb, other.gpu_memory_gb),
            min_sm=max(self.min_sm, other.min_sm),
            max_sm=min((sm for sm in (self.max_sm, other.max_sm) if sm is not None), default=None),
            packages=tuple(dict.fromkeys(self.packages + other.packages)),
        )

    @property
    def gpu_count(self) -> int:
        """How many GPUs are needed. A demand on a GPU's memory or SM implies one."""
        if self.gpus:
            return self.gpus
        return 1 if self.gpu_memory_gb or self.min_sm or self.max_sm else 0

    def suitable(self, machine: Machine) -> tuple[Gpu, ...]:
        """The machine's GPUs that have the memory and the SM."""
        return tuple(
            gpu
            for gpu in machine.gpus
            if gpu.memory_gb >= self.gpu_memory_gb and self.min_sm <= gpu.sm <= (self.max_sm or gpu.sm)
        )

    def unmet(self, machine: Machine) -> str | None:
        """What the machine lacks, in words, or None if it meets these needs."""
        if self is NO_NEEDS:
            return None
        if not machine.described:
            missing = [name for name in self.packages if installed_version(name) is None]
            if missing:
                return f"needs the package {', '.join(missing)}"
        found = len(self.suitable(machine))
        if found >= self.gpu_count:
            return None
        wanted = f"{self.gpu_count} GPUs" if self.gpu_count > 1 else "1 GPU"
        if self.gpu_memory_gb:
            wanted += f" of {self.gpu_memory_gb:g} GB"
        if self.min_sm:
            wanted += f", SM {self.min_sm} or later"
        if self.max_sm:
            wanted += f", SM {self.max_sm} or earlier"
        return f"needs {wanted}; this machine has {found or 'none'}"


NO_NEEDS = Needs()


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def described_machine(text: str) -> Machine:
    """The machine that `--machine` describes, such as `8xH100`, `2xA100:40GB`, `4xsm120:96GB` or `cpu`."""
    description = text.strip().lower()
    if description == "cpu":
        return Machine(described=True)
    found = _DESCRIPTION.fullmatch(description)
    if not found:
        raise InputError(f"--machine {text}: expected a count and a GPU, such as 8xH100 or 2xsm89:48GB, or cpu.")
    name = found["name"]
    if name not in _KNOWN_GPUS:
        name = name.removesuffix("s")  # a plural, as in `8 H100s`
    if re.fullmatch(r"sm\d+", name) and found["memory"]:
        sm = int(name.removeprefix("sm"))
        memory_gib = int(found["memory"])
    elif name in _KNOWN_GPUS:
        sm, usual_gib = _KNOWN_GPUS[name]
        memory_gib = int(found["memory"] or usual_gib)
    else:
        complaint = unknown("GPU", name, _KNOWN_GPUS)
        raise InputError(f"--machine: {complaint} Give any other as smNN:MEMORY, such as sm120:96GB.")
    count = int(found["count"] or 1)
    gpus = tuple(Gpu(f"GPU-{n}", name.upper(), memory_gib * 2**30 / 1e9, sm) for n in range(count))
    return Machine(gpus, "described", _RECENT_CUDA, described=True)


def gpu_processes() -> set[int]:
    """The processes that hold memory on any GPU. In a container the driver may list none, or the host's ids."""
    with _nvml() as available, contextlib.suppress(pynvml.NVMLError):
        if available:
            return {held.pid for gpu in _all_handles() for held in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)}
    return set()


def used_memory_gb(uuid: str) -> float:
    """What all processes together hold on this GPU, or 0 if the driver does not say."""
    with _nvml() as available, contextlib.suppress(pynvml.NVMLError):
        if available:
            memory = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid))
            return float(memory.used / 1e9)
    return 0.0


def gpus_by_number(selection: str) -> dict[str, str]:
    """The variables that give a program these GPUs by their numbers. Empty if one has none, as a MIG slice has not."""
    uuids = selection.split(",")
    if not all(uuid.startswith("GPU-") for uuid in uuids):
        return {}
    with _nvml() as available:
        if not available:
            return {}
        numbers = [pynvml.nvmlDeviceGetIndex(pynvml.nvmlDeviceGetHandleByUUID(uuid)) for uuid in uuids]
    # NVML counts in the order of the bus. CUDA would put the fastest first.
    return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, numbers)), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


@contextlib.contextmanager
def _nvml() -> Iterator[bool]:
    """Keep NVML initialised within the block. Yields False where it does not start, as on a machine with no driver."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield False
        return
    try:
        yield True
    finally:
        pynvml.nvmlShutdown()


def _all_handles() -> list[Any]:
    return [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]


def _visible_handles(selection: str | None) -> list[Any]:
    """The GPUs that a CUDA_VISIBLE_DEVICES names. As in CUDA, the list ends at an entry that is not exactly one GPU."""
    handles = _all_handles()
    if selection is None:
        return handles
    chosen = []
    for entry in selection.split(","):
        found = _handles_named(entry.strip(), handles)
        if len(found) != 1:
            break
        chosen += found
    return chosen


def _handles_named(entry: str, handles: list[Any]) -> list[Any]:
    """The GPUs that match an index, a MIG name or the start of a UUID."""
    if not entry:
        return []
    if entry.isdigit():
        index = int(entry)
        return handles[index : index + 1]
    if entry.startswith("MIG-"):
        try:
            return [pynvml.nvmlDeviceGetHandleByUUID(entry)]
        except pynvml.NVMLError:
            return []
    return [handle for handle in handles if pynvml.nvmlDeviceGetUUID(handle).startswith(entry)]


def _read_gpu(handle: Any) -> Gpu:
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    whole = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle) if uuid.startswith("MIG-") else handle
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(whole)
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle).total
    return Gpu(uuid, pynvml.nvmlDeviceGetName(handle), memory / 1e9, major * 10 + minor)
