"""What hardware a machine has, and what a case needs of it.

A machine is either read through NVML, with no CUDA context, or described by name for planning on a laptop.
"""

import importlib.metadata
import os
import re
from dataclasses import dataclass
from typing import Any

import pynvml
from pydantic import NonNegativeFloat

from enginegate.errors import InputError, unknown
from enginegate.plan.records import Record
from enginegate.plan.settings import Count


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    memory_gb: float
    sm: int


@dataclass(frozen=True)
class Machine:
    gpus: tuple[Gpu, ...] = ()
    driver: str = ""
    cuda: tuple[int, int] = (0, 0)
    described: bool = False
    """Not this machine, so its packages are taken to be installed."""

    @classmethod
    def detect(cls) -> "Machine":
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError:
            return cls()
        try:
            cuda = pynvml.nvmlSystemGetCudaDriverVersion()
            gpus = tuple(_describe(handle) for handle in _visible(os.environ.get("CUDA_VISIBLE_DEVICES")))
            return cls(gpus, pynvml.nvmlSystemGetDriverVersion(), (cuda // 1000, cuda % 1000 // 10))
        finally:
            pynvml.nvmlShutdown()


def gpu_processes() -> set[int]:
    """The processes that hold memory on any GPU. In a container the driver may list none, or the host's ids."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return set()
    try:
        return {held.pid for gpu in _visible(None) for held in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)}
    except pynvml.NVMLError:
        return set()
    finally:
        pynvml.nvmlShutdown()


def used_memory_gb(uuid: str) -> float:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return 0.0
    try:
        return float(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid)).used / 1e9)
    except pynvml.NVMLError:
        return 0.0
    finally:
        pynvml.nvmlShutdown()


def gpus_by_number(selection: str) -> dict[str, str]:
    """The variables that give a program these GPUs by their numbers. Empty if one has none, as a MIG slice has not."""
    uuids = selection.split(",")
    if not all(uuid.startswith("GPU-") for uuid in uuids):
        return {}
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return {}
    try:
        numbers = [pynvml.nvmlDeviceGetIndex(pynvml.nvmlDeviceGetHandleByUUID(uuid)) for uuid in uuids]
    finally:
        pynvml.nvmlShutdown()
    # NVML counts in the order of the bus. CUDA would put the fastest first.
    return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, numbers)), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def _visible(selection: str | None) -> list[Any]:
    """Follow CUDA's rule: indices, UUID prefixes or MIG names, up to the first entry that matches nothing."""
    handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    if selection is None:
        return handles
    chosen = []
    for entry in (part.strip() for part in selection.split(",")):
        if entry.isdigit():
            found = handles[int(entry) : int(entry) + 1]
        elif entry.startswith("MIG-"):
            try:
                found = [pynvml.nvmlDeviceGetHandleByUUID(entry)]
            except pynvml.NVMLError:
                found = []
        else:
            found = [handle for handle in handles if entry and pynvml.nvmlDeviceGetUUID(handle).startswith(entry)]
        if len(found) != 1:
            break
        chosen += found
    return chosen


def _describe(handle: Any) -> Gpu:
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    whole = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle) if uuid.startswith("MIG-") else handle
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(whole)
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle).total
    return Gpu(uuid, pynvml.nvmlDeviceGetName(handle), memory / 1e9, major * 10 + minor)


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


class Needs(Record):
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
        return self.gpus or int(bool(self.gpu_memory_gb or self.min_sm or self.max_sm))

    def suitable(self, machine: Machine) -> tuple[Gpu, ...]:
        return tuple(
            gpu
            for gpu in machine.gpus
            if gpu.memory_gb >= self.gpu_memory_gb and self.min_sm <= gpu.sm <= (self.max_sm or gpu.sm)
        )

    def unmet(self, machine: Machine) -> str | None:
        if self is NO_NEEDS:
            return None
        missing = [] if machine.described else [name for name in self.packages if installed_version(name) is None]
        if missing:
            return f"needs the package {', '.join(missing)}"
        found = len(self.suitable(machine))
        if found >= self.gpu_count:
            return None
        wanted = f"{self.gpu_count} GPU{'s' * (self.gpu_count > 1)}"
        wanted += f" of {self.gpu_memory_gb:g} GB" if self.gpu_memory_gb else ""
        wanted += f", SM {self.min_sm} or later" if self.min_sm else ""
        wanted += f", SM {self.max_sm} or earlier" if self.max_sm else ""
        return f"needs {wanted}; this machine has {found or 'none'}"


NO_NEEDS = Needs()


# Compute capability, and memory in GiB as NVIDIA names it.
_GPUS = {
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
_FORM = re.compile(r"(?:([1-9]\d{0,2})\s*x?\s*)?([a-z]+\d+[a-z]?)s?(?:\s*[:-]\s*(\d{1,4})\s*gi?b)?")
_RECENT_CUDA = (13, 0)


def described_machine(text: str) -> Machine:
    """Such as `8xH100`, `2xA100:40GB`, `4xsm120:96GB` or `cpu`."""
    if text.strip().lower() == "cpu":
        return Machine(described=True)
    if not (found := _FORM.fullmatch(text.strip().lower())):
        raise InputError(f"--machine {text}: expected a count and a GPU, such as 8xH100 or 2xsm89:48GB, or cpu.")
    count, name, memory = found.groups()
    name = name if name in _GPUS else name.removesuffix("s")
    if re.fullmatch(r"sm\d+", name) and memory:
        sm = int(name[2:])
    elif name in _GPUS:
        sm, memory = _GPUS[name][0], memory or _GPUS[name][1]
    else:
        raise InputError(f"--machine: {unknown('GPU', name, _GPUS)} Give any other as smNN:MEMORY, such as sm120:96GB.")
    gpus = tuple(Gpu(f"GPU-{n}", name.upper(), int(memory) * 2**30 / 1e9, sm) for n in range(int(count or 1)))
    return Machine(gpus, "described", _RECENT_CUDA, described=True)
