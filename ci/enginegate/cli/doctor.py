"""`enginegate doctor`"""

import contextlib
import shutil
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from enginegate.artifacts.sources import is_local
from enginegate.artifacts.store import Store
from enginegate.backends import BackendSpec, choose_backend
from enginegate.cli.plan import make_plan
from enginegate.errors import INSTALL_HINT, ExitCode, GateError
from enginegate.launch.mpirun import find_mpirun
from enginegate.launch.worker import Worker
from enginegate.plan.machine import Machine, installed_version
from enginegate.report.terminal import Terminal

Diagnosis = tuple[str, str, str]
OK, NOTE, BROKEN = "ok", "note", "BROKEN"
_PACKAGES = {
    "torch": None,
    "transformers": None,
    "mpi4py": None,
    "nvidia-modelopt": "quantized cases",
    "peft": "adapters",
}
_LEAST_SHARED_MEMORY = 2**30


def main(arguments: Namespace) -> ExitCode:
    backend, machine = choose_backend(arguments.backend), Machine.detect()
    rows = [*_hardware(machine, backend), *_packages(), *_workers(machine), *_backend(backend), *_store()]
    rows += _suites(arguments, backend, machine)
    Terminal().table(("", "state", "detail"), rows)
    return ExitCode.NO_VERDICT if any(state == BROKEN for _, state, _ in rows) else ExitCode.PASSED


def _hardware(machine: Machine, backend: BackendSpec) -> Iterator[Diagnosis]:
    for gpu in machine.gpus:
        yield "GPU", OK, f"{gpu.name}, {gpu.memory_gb:.0f} GB, SM {gpu.sm}, driver {machine.driver}"
    if not machine.gpus:
        state, effect = (NOTE, "run on the CPU") if backend.runs_on_cpu else (BROKEN, "cannot run")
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
                worker.call("os:getpid", timeout=60)
                yield "MPI", OK, f"{find_mpirun().version} started two ranks"
                device = "cuda" if machine.gpus else "cpu"
                worker.call("enginegate.modeling.loading:try_device", device, timeout=300)
                yield "reference", OK, f"computes on {device}"
            finally:
                worker.close()
    except GateError as error:
        yield "workers", BROKEN, str(error)


def _backend(backend: BackendSpec) -> Iterator[Diagnosis]:
    title = f"{backend.name} backend"
    try:
        backend.require_installed()
        if (diagnosis := backend.diagnosis()) is None:
            yield title, OK, "installed"
            return
        with tempfile.TemporaryDirectory() as logs, contextlib.closing(Worker(1, Path(logs) / "doctor")) as worker:
            checked, problems = worker.call(diagnosis, timeout=600)[0]
    except GateError as error:
        yield title, BROKEN, str(error)
        return
    yield title, BROKEN if problems else OK, f"checked {checked}"
    yield from (("", BROKEN, problem) for problem in problems)


def _store() -> Iterator[Diagnosis]:
    store = Store()
    try:
        free = shutil.disk_usage(store.folder("digests")).free
        yield "store", OK, f"{store.root}, {free / 1e9:.0f} GB free"
    except GateError as error:
        yield "store", BROKEN, str(error)


def _suites(arguments: Namespace, backend: BackendSpec, machine: Machine) -> Iterator[Diagnosis]:
    selection = Namespace(suites=arguments.suites, names=(), tier="smoke", shard=None, any_sm=False)
    try:
        plan = make_plan(selection, backend, machine)
        absent = sorted({str(case.model.source) for case in plan.cases if not is_local(case.model)})
    except GateError as error:
        yield "suites", BROKEN, str(error)
        return
    for suite in plan.suites:
        where: dict[str, int] = {}
        for case in (case for case in plan.cases if case.suite == suite):
            placement = backend.place(case, machine)
            needed = ("mpi4py", *backend.packages(case.settings), *["peft"] * case.has_adapters)
            missing = ", ".join(package for package in needed if not installed_version(package))
            fate = f"cannot run without {missing}" if missing else f"on {placement.device}"
            fate = f"skipped ({placement.skip})" if placement.skip else fate
            where[fate] = where.get(fate, 0) + 1
        state = OK if where and all(fate.startswith("on ") for fate in where) else NOTE
        yield (
            f"suite {suite}",
            state,
            "smoke cases: " + (", ".join(f"{n} {fate}" for fate, n in where.items()) or "none"),
        )
    if absent:
        yield (
            "models",
            NOTE,
            f"to be downloaded: {', '.join(absent)}. Offline, put them under LLM_MODELS_ROOT.",
        )
