"""What all the cases of one run share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from enginegate.artifacts.store import Store
from enginegate.backends import BackendSpec
from enginegate.errors import INSTALL_HINT, CheckFailed, SetupError
from enginegate.harness.gpus import GpusTaken, lease
from enginegate.harness.stopwatch import Phase, Stopwatch
from enginegate.launch.leases import Leases
from enginegate.launch.worker import Limits, Worker, WorkerLost, WorkerPool
from enginegate.plan.case import Case
from enginegate.plan.machine import Gpu, Machine, installed_version, used_memory_gb
from enginegate.plan.placement import Placement

IDLE_GB = 2.0
"""The driver itself reserves less than this."""
_RELEASES = {"engine": "enginegate.backends.worker:unload", "reference": "enginegate.modeling.reference.worker:release"}


@dataclass(kw_only=True)
class Session:
    backend: BackendSpec
    logs: Path
    machine: Machine = field(default_factory=Machine.detect)
    store: Store = field(default_factory=Store)
    require_gpu: bool = False
    share_gpu: bool = False
    reference_memory_gb: float | None = None
    patience: Limits = field(default_factory=Limits)
    leases: Leases = field(default_factory=Leases)
    say: Callable[[str], None] = print
    cores: int | None = None
    """This session's share of the host's, when cases run side by side."""
    assigned: Placement | None = None
    """Where the case in hand runs, when the controller has decided that."""
    timeout: float | None = None
    """Replaces the case's during a check that waives.txt gives a TIMEOUT."""
    crowded: bool = False
    """The GPU has proved too small for an engine and the reference at once, so they take turns."""
    occupied_gb: dict[str, float] = field(default_factory=dict)
    """What others held on each GPU when this run leased it."""
    loaded: object = None
    """Identifies the engine that the engine worker holds."""
    used: Worker | None = None
    """The last worker to have loaded an engine."""

    def __post_init__(self) -> None:
        self.pool = WorkerPool(self.logs, self.patience)
        self.stopwatch = Stopwatch()
        self._patient = True

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, error: object, *_: Any) -> None:
        self.pool.close(at_once=error is not None)
        self.leases.keep_only(())
        self.store.close()

    def place(self, case: Case) -> Placement:
        """The GPUs of the result are this run's until it ends, or has to wait for others."""
        placement = self.assigned or self.take_gpus(lambda machine: self.backend.place(case, machine, self.share_gpu))
        if self.require_gpu and placement.no_gpu:
            raise SetupError(f"--require gpu was given, but this case {placement.no_gpu}.")
        return placement

    def take_gpus(self, place: Callable[[Machine], Placement]) -> Placement:
        before = set(self.leases.held)
        try:
            placement = lease(self.leases, self.machine, place, self._stand_back, self._patient)
        except GpusTaken:
            self._patient = False  # or every later check would wait as long again
            raise
        self._note_occupants(gpu for gpu in placement.gpus if gpu.uuid not in before)
        return placement

    def take_free_gpus(self, wanted: Sequence[Gpu], most: int) -> Machine:
        """This machine with those of the GPUs that no other run holds. Waits for none."""
        self.leases.take_free(gpu.uuid for gpu in wanted)
        self.leases.keep_only(self.leases.held[:most])
        machine = replace(self.machine, gpus=tuple(gpu for gpu in wanted if gpu.uuid in self.leases.held))
        self._note_occupants(machine.gpus)
        return machine

    def _note_occupants(self, gpus: Iterable[Gpu]) -> None:
        for gpu in dict.fromkeys(gpus):
            self.occupied_gb.pop(gpu.uuid, None)
            if (used := used_memory_gb(gpu.uuid)) > IDLE_GB:
                self.occupied_gb[gpu.uuid] = used
                self.say(f"{used:.0f} GB of {gpu.uuid} is held by processes that are not this run's")

    def _stand_back(self) -> None:
        self.pool.close()
        self.say("waiting for GPUs that another run holds")

    def call(self, case: Case, stage: Phase, worker: Worker, function: str, *arguments: Any) -> list[Any]:
        with self.stopwatch("start-up"):
            worker.await_start(self.timeout_of(case))
        with self.stopwatch(stage):
            return worker.call(function, *arguments, timeout=self.timeout_of(case))

    def make_room(self, case: Case, gpus: Sequence[Gpu], gigabytes: float) -> None:
        """Have warm workers give up their models, the engine first, until each of the GPUs has this much free."""
        for role, function in _RELEASES.items():
            if all(gpu.memory_gb - used_memory_gb(gpu.uuid) >= gigabytes for gpu in gpus):
                return
            self.loaded = None
            if worker := self.pool.running(role):
                try:
                    self.call(case, "load", worker, function)
                except WorkerLost as error:
                    if role == "engine":
                        raise CheckFailed(f"the engine failed as it was unloaded: {error}") from None
                    self.say(f"the reference failed as it gave up its memory, and will be replaced: {error}")

    def timeout_of(self, case: Case) -> float:
        return self.timeout or case.timeout

    def versions(self, packages: tuple[str, ...]) -> dict[str, str | None]:
        versions = {package: installed_version(package) for package in packages}
        if missing := [package for package, version in versions.items() if version is None]:
            raise SetupError(f"this case needs {', '.join(missing)}, which is not installed. {INSTALL_HINT}")
        return versions
