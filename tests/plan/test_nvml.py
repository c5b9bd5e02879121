"""Reading GPUs, against a fake of the driver's library."""

from types import SimpleNamespace

import pynvml
import pytest

from enginegate.plan.machine import Machine, gpu_processes, gpus_by_number, used_memory_gb

SLICE = "MIG-4f2c"
MEMORY_GB = {"GPU-aa11": 80, "GPU-ab22": 40, SLICE: 20}


@pytest.fixture(autouse=True)
def driver(monkeypatch):
    def by_uuid(uuid):
        if uuid not in MEMORY_GB:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return uuid

    functions = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "SystemGetCudaDriverVersion": lambda: 13000,
        "SystemGetDriverVersion": lambda: "580.65",
        "DeviceGetCount": lambda: 2,
        "DeviceGetHandleByIndex": list(MEMORY_GB).__getitem__,
        "DeviceGetHandleByUUID": by_uuid,
        "DeviceGetUUID": str,
        "DeviceGetName": str,
        "DeviceGetDeviceHandleFromMigDeviceHandle": {SLICE: "GPU-ab22"}.get,
        "DeviceGetCudaComputeCapability": {"GPU-aa11": (9, 0), "GPU-ab22": (8, 0)}.get,
        "DeviceGetMemoryInfo": lambda uuid: SimpleNamespace(total=MEMORY_GB[uuid] * 1e9),
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", function)


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        ("1,0", [("GPU-ab22", 40, 80), ("GPU-aa11", 80, 90)]),
        ("GPU-ab", [("GPU-ab22", 40, 80)]),
        (SLICE, [(SLICE, 20, 80)]),
        ("0,7,1", [("GPU-aa11", 80, 90)]),
        ("GPU-a", []),
        ("MIG-gone", []),
        ("-1", []),
    ],
)
def test_only_what_cuda_would_see_is_used(monkeypatch, visible, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [(gpu.uuid, gpu.memory_gb, gpu.sm) for gpu in Machine.detect().gpus] == expected


def refuse(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


def test_with_no_driver_there_are_no_gpus(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", refuse)
    monkeypatch.setattr(pynvml, "nvmlShutdown", refuse)
    assert Machine.detect() == Machine()
    assert (gpu_processes(), used_memory_gb("GPU-aa11"), gpus_by_number("GPU-aa11")) == (set(), 0, {})


def test_nvml_is_shut_down_after_a_query_fails(monkeypatch):
    shutdowns = []
    monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: shutdowns.append(True))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", refuse)
    assert (gpu_processes(), used_memory_gb("GPU-gone")) == (set(), 0)
    with pytest.raises(pynvml.NVMLError):
        Machine.detect()
    assert len(shutdowns) == 3
