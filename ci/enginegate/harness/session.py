"""What all the cases of one run share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from typing_extensions import TypeVarTuple, Unpack

from enginegate.artifacts import fingerprint
from enginegate.artifacts.store import Store
from enginegate.backends import BackendSpec
from enginegate.errors import INSTALL_HINT, SetupError
from enginegate.harness.gpus import GpusTaken, lease
from enginegate.harness.loader import Loader
from enginegate.harness.stopwatch import Phase, Stopwatch
from enginegate.launch.leases import Leases
from enginegate.launch.worker import Limits, Worker, WorkerPool
from enginegate.plan.case import Case
from enginegate.plan.machine import Gpu, Machine, installed_version, used_memory_gb
from enginegate.plan.placement import Placement

IDLE_GB = 2.0
"""The driver itself reserves less than this."""

Arguments = TypeVarTuple("Arguments")
Returned = TypeVar("Returned")


@dataclass(kw_only=True)
class Session:
    """What all the cases of a run share: the backend, the store, the GPUs that are leased, and warm workers."""

    backend: BackendSpec
    logs: Path
    machine: Machine = field(default_factory=Machine.detect)
    store: Store = field(default_factory=Store)
    require_gpu: bool = False
    share_gpu: bool = False
    reference_memory_gb: float | None = None
    recording: bool = False
    """The reference's weights are not read. What would need them is kept for `enginegate judge`."""
    limits: Limits = field(default_factory=Limits)
    leases: Leases = field(default_factory=Leases)
    say: Callable[[str], None] = print
    cores: int | None = None
    """This session's share of the host's, when cases run side by side."""
    assigned: Placement | None = None
    """Where the case in hand runs, when the controller has decided that."""
    timeout: float | None = None
    """Replaces the case's during a check that waives.txt gives a TIMEOUT."""
    occupied_gb: dict[str, float] = field(default_factory=dict)
    """What others held on each GPU when this run leased it."""

    def __post_init__(self) -> None:
        self.pool = WorkerPool(self.logs, self.limits)
        self.loader = Loader(self)
        self.stopwatch = Stopwatch()
        self._waits_for_gpus = True
        self._code: dict[tuple[tuple[str, ...], tuple[str, ...]], dict[str, object]] = {}

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, error: object, *_: Any) -> None:
        self.loader.release_all(at_once=error is not None)
        self.leases.keep_only(())
        self.store.close()

    def place(self, case: Case) -> Placement:
        """Where a case runs. Its GPUs are this run's until the run ends, or has to wait for others."""
        placement = self.assigned or self.take_gpus(lambda machine: self.backend.place(case, machine, self.share_gpu))
        if self.require_gpu and placement.no_gpu:
            raise SetupError(f"--require gpu was given, but this case {placement.no_gpu}.")
        return placement

    def take_gpus(self, place: Callable[[Machine], Placement]) -> Placement:
        """Lease the GPUs that `place` picks, waiting for other runs if need be."""
        before = set(self.leases.held)
        try:
            placement = lease(self.leases, self.machine, place, self._stand_back, self._waits_for_gpus)
        except GpusTaken:
            self._waits_for_gpus = False  # or every later check would wait as long again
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
            used = used_memory_gb(gpu.uuid)
            if used > IDLE_GB:
                self.occupied_gb[gpu.uuid] = used
                self.say(f"{used:.0f} GB of {gpu.uuid} is held by processes that are not this run's")

    def _stand_back(self) -> None:
        self.loader.release_all()
        self.say("waiting for GPUs that another run holds")

    def call(
        self,
        case: Case,
        phase: Phase,
        worker: Worker,
        function: Callable[[Unpack[Arguments]], Returned] | str,
        *arguments: Unpack[Arguments],
    ) -> list[Returned]:
        """Call a function on a worker's ranks within the case's timeout, and charge the time to a phase."""
        with self.stopwatch("start-up"):
            worker.await_start(self.timeout_of(case))
        with self.stopwatch(phase):
            return worker.call(function, *arguments, timeout=self.timeout_of(case))

    def timeout_of(self, case: Case) -> float:
        return self.timeout or case.timeout

    def code_of(self, modules: tuple[str, ...], packages: tuple[str, ...]) -> dict[str, object]:
        """The fingerprint of a build's code. It is taken once, since warm workers keep the code that they loaded."""
        if (modules, packages) not in self._code:
            self._code[modules, packages] = {
                "packages": fingerprint.packages(packages, self.store),
                "code": fingerprint.code(modules, self.store),
            }
        return self._code[modules, packages]

    def require_packages(self, packages: Sequence[str]) -> dict[str, str | None]:
        """The version of each package. Raises a SetupError if one is not installed."""
        versions = {package: installed_version(package) for package in packages}
        if missing := [package for package, version in versions.items() if version is None]:
            raise SetupError(f"this case needs {', '.join(missing)}, which is not installed. {INSTALL_HINT}")
        return versions
