"""`enginegate doctor`: finds out what this machine can run, and how to mend what it cannot."""

import contextlib
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from enginegate.artifacts.sources import is_local
from enginegate.artifacts.store import Store
from enginegate.backends import BackendSpec, choose_backend
from enginegate.errors import INSTALL_HINT, GateError
from enginegate.harness.remote import loading
from enginegate.launch.mpirun import find_mpirun
from enginegate.launch.worker import Worker
from enginegate.plan.case import Case
from enginegate.plan.machine import Machine, installed_version
from enginegate.run.options import PlanOptions
from enginegate.run.planning import make_plan

Diagnosis = tuple[str, str, str]
"""A row of the table: what was looked at, its state, and the details."""
OK = "ok"
NOTE = "note"
BROKEN = "BROKEN"
_PACKAGES = {
    "torch": None,
    "transformers": None,
    "mpi4py": None,
    "nvidia-modelopt": "quantized cases",
    "peft": "adapters",
}
"""What each package is needed for. None stands for every case."""
_LEAST_SHARED_MEMORY = 2**30


def diagnose(options: PlanOptions) -> list[Diagnosis]:
    """Look at the hardware, the packages, real workers, the backend, the store and the smoke tier."""
    backend = choose_backend(options.backend)
    try:
        machine = Machine.detect()
        hardware = list(_hardware(machine, backend))
    except GateError as error:
        machine = Machine()
        hardware = [("GPU", BROKEN, f"{error} The rows below are for the CPU.")]
    rows = [*hardware, *_packages(), *_workers(machine), *_backend(backend), *_store()]
    return [*rows, *_suites(options, backend, machine)]


def _hardware(machine: Machine, backend: BackendSpec) -> Iterator[Diagnosis]:
    for gpu in machine.gpus:
        yield "GPU", OK, f"{gpu.name}, {gpu.memory_gb:.0f} GB, SM {gpu.sm}, driver {machine.driver}"
    if any(gpu.is_slice for gpu in machine.gpus):
        yield "MIG", NOTE, "NCCL cannot join slices, so a case with several ranks needs whole GPUs or --share-gpu."
    if not machine.gpus:
        state = NOTE if backend.runs_on_cpu else BROKEN
        effect = "run on the CPU" if backend.runs_on_cpu else "cannot run"
        yield "GPU", state, f"none, so cases {effect}. If there is one, check nvidia-smi and CUDA_VISIBLE_DEVICES."
    if len(machine.gpus) > 1 and shutil.disk_usage("/dev/shm").free < _LEAST_SHARED_MEMORY:
        yield (
            "/dev/shm",
            NOTE,
            "under 1 GB is free, too little for NCCL. Start the container with --shm-size 16g.",
        )


def _packages() -> Iterator[Diagnosis]:
    for package, needed_for in _PACKAGES.items():
        if version := installed_version(package):
            yield package, OK, version
        else:
            yield (
                package,
                NOTE if needed_for else BROKEN,
                f"missing; needed for {needed_for or 'every case'}. {INSTALL_HINT}",
            )


def _workers(machine: Machine) -> Iterator[Diagnosis]:
    try:
        with tempfile.TemporaryDirectory() as logs:
            worker = Worker(2, Path(logs) / "doctor")
            try:
                worker.ping(timeout=60)
                yield "MPI", OK, f"{find_mpirun().version} started two ranks"
                device = "cuda" if machine.gpus else "cpu"
                worker.call(loading.try_device, device, timeout=300)
                yield "reference", OK, f"computes on {device}"
            finally:
                worker.close()
    except GateError as error:
        yield "workers", BROKEN, str(error)


def _backend(backend: BackendSpec) -> Iterator[Diagnosis]:
    title = f"{backend.name} backend"
    try:
        backend.require_installed()
        diagnosis = backend.diagnosis()
        if diagnosis is None:
            yield title, OK, "installed"
            return
        with tempfile.TemporaryDirectory() as logs, contextlib.closing(Worker(1, Path(logs) / "doctor")) as worker:
            answers: list[tuple[str, list[str]]] = worker.call(diagnosis, timeout=600)
    except GateError as error:
        yield title, BROKEN, str(error)
        return
    checked, problems = answers[0]
    yield title, BROKEN if problems else OK, f"checked {checked}"
    yield from (("", BROKEN, problem) for problem in problems)


def _store() -> Iterator[Diagnosis]:
    store = Store()
    try:
        free = shutil.disk_usage(store.folder("digests")).free
        yield "store", OK, f"{store.root}, {free / 1e9:.0f} GB free"
    except GateError as error:
        yield "store", BROKEN, str(error)


def _fate(case: Case, backend: BackendSpec, machine: Machine) -> str:
    """Where a case would run here, or why it would not."""
    placement = backend.place(case, machine)
    if placement.skip:
        return f"skipped ({placement.skip})"
    needed = ["mpi4py", *backend.packages(case.settings)]
    if case.has_adapters:
        needed.append("peft")
    if missing := [package for package in needed if not installed_version(package)]:
        return f"cannot run without {', '.join(missing)}"
    return f"on {placement.device}"


def _suites(options: PlanOptions, backend: BackendSpec, machine: Machine) -> Iterator[Diagnosis]:
    try:
        plan = make_plan(options, backend, machine)
        models = {model for case in plan.cases for model in (case.model, case.reference) if model}
        absent = sorted({str(model.source) for model in models if not is_local(model)})
    except GateError as error:
        yield "suites", BROKEN, str(error)
        return
    for suite in plan.suites:
        fates = Counter(_fate(case, backend, machine) for case in plan.cases if case.suite == suite)
        state = OK if fates and all(fate.startswith("on ") for fate in fates) else NOTE
        counted = ", ".join(f"{count} {fate}" for fate, count in fates.items())
        yield f"suite {suite}", state, f"smoke cases: {counted or 'none'}"
    if absent:
        yield (
            "models",
            NOTE,
            f"to be downloaded: {', '.join(absent)}. Offline, put them under LLM_MODELS_ROOT.",
        )
