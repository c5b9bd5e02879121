"""What hardware a machine has, and what a case needs of it.

A machine is either read through NVML, with no CUDA context, or described by name for planning on a laptop.
"""

import contextlib
import importlib.metadata
import os
import re
from collections import Counter
from dataclasses import dataclass

import psutil
import pynvml
from pydantic import NonNegativeFloat

from enginegate.errors import InputError, unknown
from enginegate.plan import nvml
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
_MAY_NAME_A_GPU = re.compile(r"\s*(\d|GPU-|MIG-)")
"""Any other CUDA_VISIBLE_DEVICES, such as an empty one or -1, asks for the CPU, whatever state the driver is in."""


@dataclass(frozen=True)
class Gpu:
    """One GPU, or one MIG slice of a GPU."""

    uuid: str
    name: str
    memory_gb: float
    sm: int
    """The compute capability, such as 89 for 8.9."""

    @property
    def is_slice(self) -> bool:
        """A process can use only one MIG slice, and NCCL joins none."""
        return self.uuid.startswith(nvml.SLICE_PREFIX)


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
        """This machine, with the GPUs that CUDA_VISIBLE_DEVICES allows. Raises a SetupError if the driver fails."""
        selection = os.environ.get("CUDA_VISIBLE_DEVICES")
        if selection is not None and not _MAY_NAME_A_GPU.match(selection):
            return cls()
        try:
            with nvml.initialised():
                # NVML gives 12.4 as 12040.
                major, rest = divmod(pynvml.nvmlSystemGetCudaDriverVersion(), 1000)
                gpus = dict.fromkeys(_read_gpu(handle) for handle in nvml.visible_devices(selection))
                return cls(tuple(gpus), pynvml.nvmlSystemGetDriverVersion(), (major, rest // 10))
        except nvml.FAILURES as error:
            if nvml.means_no_gpu(error):
                return cls()
            raise nvml.driver_failed(f"NVIDIA's driver cannot describe this machine's GPUs ({error})") from None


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
        """The machine's GPUs that have the memory and the SM. Where several are needed, MIG slices do not count."""
        fitting = [
            gpu
            for gpu in machine.gpus
            if gpu.memory_gb >= self.gpu_memory_gb and self.min_sm <= gpu.sm <= (self.max_sm or gpu.sm)
        ]
        if self.gpu_count > 1:
            return tuple(gpu for gpu in fitting if not gpu.is_slice)
        return tuple(fitting)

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
        return f"needs {wanted}; this machine has {self._on_hand(machine, found)}"

    def _on_hand(self, machine: Machine, suitable: int) -> str:
        """How many GPUs the machine has, and if some are of no use, what they are."""
        if suitable == len(machine.gpus):
            return str(suitable or "none")
        kinds = Counter(f"{gpu.name} ({gpu.memory_gb:.1f} GB, SM {gpu.sm})" for gpu in machine.gpus)
        listed = " and ".join(f"{count} x {kind}" for kind, count in kinds.items())
        words = f"{listed}, of which {suitable or 'none'} {'fit' if suitable > 1 else 'fits'}"
        if self.gpu_count > 1 and any(gpu.is_slice for gpu in machine.gpus):
            words += ", as NCCL cannot join MIG slices"
        return words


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
    pids: set[int] = set()
    with contextlib.suppress(*nvml.FAILURES), nvml.initialised():
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(*nvml.FAILURES):  # one GPU that is lost must not hide the others' processes
                gpu = pynvml.nvmlDeviceGetHandleByIndex(index)
                pids.update(held.pid for held in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu))
    return pids


def used_memory_gb(uuid: str) -> float:
    """What all processes together hold on this GPU, or 0 if the driver does not say."""
    with contextlib.suppress(*nvml.FAILURES), nvml.initialised():
        memory = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid))
        return float(memory.used / 1e9)
    return 0.0


def gpus_by_number(selection: str) -> dict[str, str]:
    """The variables that give a program these GPUs by their numbers.

    Empty if one has none, as a MIG slice has not, or if the driver does not say. The UUIDs then stay as they are.
    """
    uuids = selection.split(",")
    if not all(uuid.startswith("GPU-") for uuid in uuids):
        return {}
    try:
        with nvml.initialised():
            numbers = [pynvml.nvmlDeviceGetIndex(pynvml.nvmlDeviceGetHandleByUUID(uuid)) for uuid in uuids]
    except nvml.FAILURES:
        return {}
    # NVML counts in the order of the bus. CUDA would put the fastest first.
    return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, numbers)), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def _read_gpu(handle: nvml.Handle) -> Gpu:
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    whole = handle
    if uuid.startswith(nvml.SLICE_PREFIX):
        whole = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(whole)
    return Gpu(uuid, pynvml.nvmlDeviceGetName(handle), _memory_bytes(handle) / 1e9, major * 10 + minor)


def _memory_bytes(handle: nvml.Handle) -> int:
    """A GPU with no memory of its own, such as the GB10, has no figure for it, and computes in the host's."""
    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).total)
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
            raise
    return int(psutil.virtual_memory().total)
