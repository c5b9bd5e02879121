"""Finds, through the driver's library NVML, the devices that a CUDA program would be given.

A driver that fails is never taken for a machine with no GPU, or its cases would pass on the CPU.
"""

import contextlib
import ctypes.util
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pynvml

from enginegate.errors import SetupError

Handle = Any
"""NVML's handle on a GPU or a MIG slice."""
SLICE_PREFIX = "MIG-"
"""How the UUID of a MIG slice starts."""
FAILURES = (pynvml.NVMLError, UnicodeDecodeError)
"""What a call may raise. Some drivers give a name that is not text."""
_NO_SUCH_DEVICE = (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_INVALID_ARGUMENT)
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR = "0x10de"
_GPU_CLASS = "0x03"
_DEVICE_FILES = Path("/dev")
_CUDA_SECONDS = 60
"""How long CUDA may take to list its devices."""


def driver_failed(problem: str) -> SetupError:
    """The error for a machine that may have GPUs, but cannot read them."""
    return SetupError(
        f"{problem}. Check nvidia-smi. To go on, set CUDA_VISIBLE_DEVICES to the UUIDs of GPUs that work, "
        "or to an empty value for the CPU."
    )


@contextlib.contextmanager
def initialised() -> Iterator[None]:
    """Keep NVML initialised within the block."""
    pynvml.nvmlInit()
    try:
        yield
    finally:
        with contextlib.suppress(pynvml.NVMLError):  # every answer is in by now
            pynvml.nvmlShutdown()


def means_no_gpu(error: Exception) -> bool:
    """Whether NVML failed only because this machine has no GPU that it could compute on."""
    code = getattr(error, "value", None)
    if code == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
        # A container can be given its GPUs and CUDA, but not NVML.
        return not (any(_DEVICE_FILES.glob("nvidia[0-9]*")) and ctypes.util.find_library("cuda"))
    if code == pynvml.NVML_ERROR_DRIVER_NOT_LOADED:
        # An image for CPUs can hold the library too, but beside a GPU this is a driver that has broken.
        return not any(map(_is_nvidia_gpu, _PCI_DEVICES.glob("*")))
    return False


def _is_nvidia_gpu(device: Path) -> bool:
    try:
        vendor = (device / "vendor").read_text()
        kind = (device / "class").read_text()
    except OSError:
        return False
    return vendor.startswith(_NVIDIA_VENDOR) and kind.startswith(_GPU_CLASS)


def visible_devices(selection: str | None) -> list[Handle]:
    """What a value of CUDA_VISIBLE_DEVICES allows. A GPU in MIG mode cannot compute, so its slices stand for it."""
    if selection is None:
        gpus = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        devices = [device for gpu in gpus for device in _parts(gpu)]
    else:
        gpus = _selected([entry.strip() for entry in selection.split(",")])
        # Given such a GPU by name, CUDA takes its first slice.
        devices = [device for gpu in gpus for device in _parts(gpu)[:1]]
    if gpus and not devices:
        raise driver_failed("the GPUs are in MIG mode, and have no slice that this user may use")
    return devices


def _selected(entries: list[str]) -> list[Handle]:
    """As in CUDA, the list ends at an entry that is not exactly one device. No other device needs to be readable."""
    numbered = _in_cudas_order() if any(entry.isdecimal() for entry in entries) else []
    chosen = []
    for entry in entries:
        if entry.isdecimal():
            number = int(entry)
            found = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in numbered[number : number + 1]]
        elif entry.startswith(SLICE_PREFIX):
            found = _slice_named(entry)
        else:
            found = _gpus_starting_with(entry)
        if len(found) != 1:
            break
        chosen += found
    return chosen


def _slice_named(uuid: str) -> list[Handle]:
    try:
        return [pynvml.nvmlDeviceGetHandleByUUID(uuid)]
    except pynvml.NVMLError as error:
        if error.value in _NO_SUCH_DEVICE:
            return []
        raise


def _gpus_starting_with(start: str) -> list[Handle]:
    if not start.startswith("GPU-"):
        return []
    uuids = _of_each_gpu(pynvml.nvmlDeviceGetUUID)
    indexes = [index for index, uuid in enumerate(uuids) if uuid and uuid.startswith(start)]
    if not indexes and None in uuids:
        raise driver_failed(f"{start} may be GPU {uuids.index(None)}, which the driver cannot read")
    return [pynvml.nvmlDeviceGetHandleByIndex(index) for index in indexes]


def _of_each_gpu(query: Callable[[Handle], str]) -> list[str | None]:
    """An answer for each of NVML's indexes, or None where the GPU gives none."""
    answers: list[str | None] = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            answers.append(query(pynvml.nvmlDeviceGetHandleByIndex(index)))
        except FAILURES:
            answers.append(None)
    return answers


def _in_cudas_order() -> list[int]:
    """NVML's index for each of CUDA's numbers. NVML counts along the bus, but CUDA puts the fastest kind first."""
    names = _of_each_gpu(pynvml.nvmlDeviceGetName)
    along_the_bus = list(range(len(names)))
    if len(set(names)) <= 1 or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return along_the_bus
    uuids = _of_each_gpu(pynvml.nvmlDeviceGetUUID)
    indexes = [uuids.index(uuid) for uuid in _ask_cuda() if uuid in uuids]
    # A CUDA that does not start has no order, and the first worker will say that it cannot compute.
    return indexes or along_the_bus


def _ask_cuda() -> list[str]:
    """The UUIDs of all GPUs, as CUDA numbers them. In a process of its own, because CUDA does not survive a fork."""
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("cuda_order.py"))]
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_CUDA_SECONDS)
    except subprocess.TimeoutExpired:
        raise driver_failed(f"CUDA did not list its GPUs within {_CUDA_SECONDS} s") from None
    return done.stdout.split() if done.returncode == 0 else []


def _parts(device: Handle) -> list[Handle]:
    """The slices of a GPU in MIG mode. Any other device is its own one part."""
    try:
        current_mode, _ = pynvml.nvmlDeviceGetMigMode(device)
    except pynvml.NVMLError:  # it has no such mode. If it is broken instead, reading it will fail
        return [device]
    if current_mode != pynvml.NVML_DEVICE_MIG_ENABLE:
        return [device]
    slices = []
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(device)):
        try:
            slices.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(device, index))
        except pynvml.NVMLError as error:
            # A place may be empty, or hold another job's slice.
            if error.value not in (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_NO_PERMISSION):
                raise
    return slices
