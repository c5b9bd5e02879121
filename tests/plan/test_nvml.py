"""Reading GPUs, against a fake of the driver's library."""

import subprocess
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from enginegate.errors import SetupError
from enginegate.plan.machine import Machine, gpu_processes, gpus_by_number, used_memory_gb

SLICE = "MIG-4f2c"
MEMORY_GB = {"GPU-aa11": 80, "GPU-ab22": 40, SLICE: 20}


def failing(code, on=None, otherwise=None):
    """A function of NVML's that fails, or with `on`, that fails for that first argument alone."""

    def function(*arguments):
        if on is None or arguments[0] == on:
            raise pynvml.NVMLError(code)
        return otherwise(*arguments)

    return function


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Stands for /dev and for the PCI bus, with no GPU in either."""
    monkeypatch.setattr("enginegate.plan.nvml._PCI_DEVICES", tmp_path)
    monkeypatch.setattr("enginegate.plan.nvml._DEVICE_FILES", tmp_path)
    return tmp_path


@pytest.fixture(autouse=True)
def driver(monkeypatch):
    def by_uuid(uuid):
        if uuid not in MEMORY_GB:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return uuid

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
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
        "DeviceGetMemoryInfo": lambda uuid: SimpleNamespace(total=MEMORY_GB[uuid] * 1e9, used=1e9),
        "DeviceGetMigMode": failing(pynvml.NVML_ERROR_NOT_SUPPORTED),
        "DeviceGetIndex": list(MEMORY_GB).index,
        "DeviceGetComputeRunningProcesses": lambda uuid: [SimpleNamespace(pid=MEMORY_GB[uuid])],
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
        ("0,0", [("GPU-aa11", 80, 90)]),
    ],
)
def test_only_what_cuda_would_see_is_used(monkeypatch, visible, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert [(gpu.uuid, gpu.memory_gb, gpu.sm) for gpu in Machine.detect().gpus] == expected


@pytest.mark.parametrize("code", [pynvml.NVML_ERROR_DRIVER_NOT_LOADED, pynvml.NVML_ERROR_LIBRARY_NOT_FOUND])
def test_with_no_driver_there_are_no_gpus_unless_the_host_has_one(monkeypatch, host, code):
    monkeypatch.setattr(pynvml, "nvmlInit", failing(code))
    assert Machine.detect() == Machine()
    assert (gpu_processes(), used_memory_gb("GPU-aa11"), gpus_by_number("GPU-aa11")) == (set(), 0, {})

    (host / "nvidia0").mkdir()
    (host / "nvidia0/vendor").write_text("0x10de\n")
    (host / "nvidia0/class").write_text("0x030200\n")
    monkeypatch.setattr("ctypes.util.find_library", lambda name: f"lib{name}.so.1")
    with pytest.raises(SetupError, match="nvidia-smi"):
        Machine.detect()


def test_nvml_is_shut_down_after_a_query_fails(monkeypatch):
    shutdowns = []
    monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: shutdowns.append(True))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", failing(pynvml.NVML_ERROR_UNKNOWN))
    assert (gpu_processes(), used_memory_gb("GPU-gone")) == (set(), 0)
    with pytest.raises(SetupError):
        Machine.detect()
    assert len(shutdowns) == 3


@pytest.mark.parametrize(
    "code",
    [pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH],
)
@pytest.mark.parametrize(
    "function",
    [
        *("Init", "SystemGetCudaDriverVersion", "SystemGetDriverVersion", "DeviceGetCount", "DeviceGetHandleByIndex"),
        *("DeviceGetUUID", "DeviceGetName", "DeviceGetCudaComputeCapability", "DeviceGetMemoryInfo"),
    ],
)
def test_a_driver_that_fails_is_no_cpu_machine_unless_the_cpu_was_asked_for(monkeypatch, function, code):
    monkeypatch.setattr(pynvml, f"nvml{function}", failing(code))
    with pytest.raises(SetupError, match="CUDA_VISIBLE_DEVICES"):
        Machine.detect()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert Machine.detect().gpus == ()


@pytest.mark.parametrize("function", ["Shutdown", "DeviceGetIndex", "DeviceGetHandleByUUID"])
def test_what_a_run_can_do_without_stops_nothing(monkeypatch, function):
    monkeypatch.setattr(pynvml, f"nvml{function}", failing(pynvml.NVML_ERROR_UNKNOWN))
    assert len(Machine.detect().gpus) == 2
    assert gpus_by_number("GPU-ab22").get("CUDA_VISIBLE_DEVICES") == ("1" if function == "Shutdown" else None)


def test_a_lost_gpu_stops_only_those_who_ask_for_it(monkeypatch):
    by_index = failing(pynvml.NVML_ERROR_GPU_IS_LOST, on=0, otherwise=pynvml.nvmlDeviceGetHandleByIndex)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", by_index)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-ab22")
    assert ([gpu.uuid for gpu in Machine.detect().gpus], gpu_processes()) == (["GPU-ab22"], {40})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-aa11")
    with pytest.raises(SetupError, match="GPU-aa11 may be GPU 0"):
        Machine.detect()


@pytest.mark.parametrize("arguments", [["plan"], ["run"], ["doctor"]])
def test_a_command_explains_a_lost_gpu(cli, suites, monkeypatch, arguments):
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", failing(pynvml.NVML_ERROR_GPU_IS_LOST))
    monkeypatch.setattr("enginegate.tools.doctor._workers", lambda _: [])
    done = cli(*arguments, "--suites", suites("smoke: [{model: tiny}]"))
    said = done.stdout + done.stderr
    assert (done.returncode, "nvidia-smi" in said, "Traceback" in said) == (3, True, False), said


def test_a_gpu_with_no_memory_of_its_own_has_the_hosts(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", failing(pynvml.NVML_ERROR_NOT_SUPPORTED))
    assert Machine.detect().gpus[0].memory_gb == psutil.virtual_memory().total / 1e9


@pytest.mark.parametrize(("visible", "expected"), [(None, ["GPU-aa11", SLICE]), ("GPU-ab22", [SLICE]), ("1", [SLICE])])
def test_a_gpu_in_mig_mode_counts_as_its_slices(monkeypatch, visible, expected):
    no_slice = failing(pynvml.NVML_ERROR_NOT_FOUND)
    functions = {
        "MemoryInfo": failing(pynvml.NVML_ERROR_NO_PERMISSION, on="GPU-ab22", otherwise=pynvml.nvmlDeviceGetMemoryInfo),
        "MigMode": lambda gpu: [int(gpu == "GPU-ab22")] * 2,
        "MaxMigDeviceCount": lambda gpu: 7,
        "MigDeviceHandleByIndex": lambda gpu, index: SLICE if index == 2 else no_slice(),
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", function)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu.uuid for gpu in Machine.detect().gpus] == expected

    monkeypatch.setattr(pynvml, "nvmlDeviceGetMigDeviceHandleByIndex", no_slice)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with pytest.raises(SetupError, match="MIG mode, and have no slice"):
        Machine.detect()


CUDA = """
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int number) { *device = number; return 0; }
int cuDeviceGetUuid(char *uuid, int device) { uuid[15] = 1 - device; return 0; }
"""


def test_among_gpus_of_several_kinds_a_number_is_cudas(monkeypatch, program, tmp_path):
    """This CUDA puts the second GPU on the bus first."""
    build = [program("gcc"), "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=CUDA, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    on_bus = list(MEMORY_GB)
    monkeypatch.setattr(
        pynvml, "nvmlDeviceGetUUID", lambda gpu: f"GPU-00000000-0000-0000-0000-{on_bus.index(gpu):012d}"
    )
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert [gpu.name for gpu in Machine.detect().gpus] == ["GPU-ab22"]
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert [gpu.name for gpu in Machine.detect().gpus] == ["GPU-aa11"]
