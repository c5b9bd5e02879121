"""What all the cases of one run share."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from enginegate.backends import BackendSpec
from enginegate.errors import INSTALL_HINT, SetupError
from enginegate.launch.pool import Pool
from enginegate.launch.worker import Worker
from enginegate.plan.case import Case
from enginegate.plan.machine import Machine, installed_version
from enginegate.plan.placement import Placement
from enginegate.store import Store


@dataclass(kw_only=True)
class Session:
    backend: BackendSpec
    logs: Path
    machine: Machine = field(default_factory=Machine.detect)
    store: Store = field(default_factory=Store)
    require_gpu: bool = False
    share_gpu: bool = False
    reference_memory_gb: float | None = None
    crowded: bool = False
    """The GPU has proved too small for an engine and the reference at once, so they take turns."""
    loaded: object = None
    """Identifies the engine that the engine worker holds."""
    used: Worker | None = None
    """The last worker to have loaded an engine."""

    def __post_init__(self) -> None:
        self.pool = Pool(self.logs)

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: Any) -> None:
        self.pool.close()
        self.store.close()

    def place(self, case: Case) -> Placement:
        placement = self.backend.place(case, self.machine, self.share_gpu)
        if self.require_gpu and placement.no_gpu:
            raise SetupError(f"--require gpu was given, but this case {placement.no_gpu}.")
        return placement

    def versions(self, packages: tuple[str, ...]) -> dict[str, str | None]:
        versions = {package: installed_version(package) for package in packages}
        if missing := [package for package, version in versions.items() if version is None]:
            raise SetupError(f"this case needs {', '.join(missing)}, which is not installed. {INSTALL_HINT}")
        return versions
