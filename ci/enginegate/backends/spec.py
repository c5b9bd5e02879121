"""A backend as the controller knows it: what it can do, and which steps build its engines."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from enginegate.artifacts.model_files import exported_formats
from enginegate.artifacts.sources import locate
from enginegate.contract import Ability, Adapter, Job
from enginegate.errors import InputError
from enginegate.plan.case import Case
from enginegate.plan.machine import NO_NEEDS, Machine, Needs
from enginegate.plan.placement import Placement, place
from enginegate.plan.schema import Model
from enginegate.plan.settings import Settings
from enginegate.plan.shape import Shape


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One step of a build. Its result is stored, and is the next step's input."""

    kind: str
    """Names the step to `Backend.build`, and its folder in the store."""
    inputs: Mapping[str, object] = field(default_factory=dict)
    """What changes the result, beyond the step before and the libraries' versions."""
    code: tuple[str, ...] = ()
    """The modules whose source changes the result."""
    calibrates: bool = False
    spoils_worker: bool = False
    """It leaves state behind that would change a later build, so its process is not used again."""
    holds_adapters: bool = False
    tied_to_gpu: bool = False
    gpus: int = 1
    on_cpu: bool = False
    """It uses no GPU, so it can run while another case has them all."""
    imports: tuple[str, ...] = ()
    """Large modules that it imports, which the report then counts as start-up."""


@dataclass(frozen=True, kw_only=True)
class BackendSpec(ABC):
    """Nothing here imports an engine, so a laptop can plan for any backend."""

    name: str
    entry: str
    """`module:class` of the Backend."""
    arguments: tuple[object, ...] = ()
    runs_on_cpu: bool = False
    in_process: bool = False
    """One Python thread of the worker drives an engine, and a worker can hold two. The speed gate uses both facts."""

    @abstractmethod
    def unsupported(self, shape: Shape, settings: Settings) -> str | None:
        """Why this backend leaves a case out."""

    @abstractmethod
    def packages(self, settings: Settings) -> tuple[str, ...]:
        """What a build needs installed. Their versions are part of its key in the store."""

    @abstractmethod
    def stages(self, job: Job) -> Sequence[Stage]:
        """With none, the model's own folder is loaded."""

    @abstractmethod
    def commands(self, job: Job) -> Sequence[str]:
        """What building and loading would run, for people to read."""

    def diagnosis(self) -> str | None:
        """For `doctor`: a worker's `module:function` that lists how the installed engine differs from what we use."""
        return None

    def require_installed(self) -> None:  # noqa: B027 - most backends have nothing to check before `packages`
        """Raise a SetupError that says how to install the backend."""

    def needs(self, settings: Settings) -> Needs:
        """The GPUs that this backend has kernels for."""
        return NO_NEEDS

    def lacks(self, job: Job) -> Mapping[Ability, str]:
        """What such an engine cannot do, and why. A loaded engine's profile may add more."""
        return {}

    def optional(self) -> frozenset[Ability]:
        """Abilities that an engine has only if `Job.extras` asked for them when it was built or loaded."""
        return frozenset()

    def driver(self, job: Job) -> tuple[str, ...] | None:
        """None if every rank runs the engine. Otherwise one process drives it, started by mpirun through this command.

        With an empty command that process is the only rank.
        """
        return None

    def reloads(self) -> bool:
        """Whether a worker that has held one engine can be trusted with another."""
        return True

    def shares_gpus(self) -> bool:
        """Whether an engine takes only the GPU memory that it uses, so that several cases can run on one GPU."""
        return False

    def mixes_beam_widths(self, settings: Settings) -> bool:
        return True

    def defaults(self, model: Path) -> dict[str, Any]:
        """Settings for `check` where nothing else gives them."""
        return {}

    def settled(self, engine: Path | None, options: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that an engine already built, and the user's engine options, leave no choice about."""
        if options:
            raise InputError(f"the {self.name} backend takes no --engine-options. They are for --backend trtllm.")
        if engine is None:
            return {}
        return dict(zip(("quant", "kv_cache"), exported_formats(locate(Model(source=str(engine)))), strict=True))

    def place(self, case: Case, machine: Machine, share_gpu: bool = False) -> Placement:
        kernels = self.needs(case.settings)
        return place(case, machine, runs_on_cpu=self.runs_on_cpu, share_gpu=share_gpu, kernels=kernels)


def job_of(case: Case, device: str, source: Path, adapters: Sequence[Adapter]) -> Job:
    return Job(
        source=source,
        name=case.model_name,
        shape=case.shape,
        settings=case.settings,
        device=device,
        adapters=tuple(adapters),
        lora_targets=case.model.lora_targets,
        trusted=case.model.trust_remote_code,
        options=case.options,
        server=case.server,
    )


def planned_job(case: Case, device: str) -> Job:
    """With names where the folders will be, since planning downloads and builds nothing."""
    names = [*(adapter.source for adapter in case.model.adapters), *(f"ADAPTER{n}" for n in range(case.settings.lora))]
    source = Path(case.model.source or f"MINIATURE-{case.model.miniature}")
    return job_of(case, device, source, [Adapter(name, Path(name)) for name in names])
