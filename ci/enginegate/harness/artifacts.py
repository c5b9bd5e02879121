"""Gets a case's model, engine and adapters from the store, and names everything that each depends on."""

import functools
import importlib.util
from dataclasses import replace
from pathlib import Path
from typing import Any

from enginegate.artifacts import bundled
from enginegate.artifacts.datasets import calibration_samples
from enginegate.artifacts.digests import key_of
from enginegate.artifacts.miniatures import miniature_config
from enginegate.artifacts.model_files import EXPORT_CONFIG, exported_formats, model_files
from enginegate.artifacts.sources import locate, locate_adapter
from enginegate.backends.spec import Stage, job_of
from enginegate.contract import Ability, Adapter, Job
from enginegate.errors import CheckFailed, InputError
from enginegate.harness.session import Session
from enginegate.harness.workers import Workers
from enginegate.launch.worker import WorkerLost
from enginegate.plan.case import Case
from enginegate.plan.placement import Placement, build_gb
from enginegate.plan.schema import Model
from enginegate.plan.settings import Settings

_SYNTHETIC = "enginegate.modeling.synthetic"


class Artifacts:
    def __init__(self, session: Session, case: Case, placement: Placement) -> None:
        self._session, self._case, self._placement = session, case, placement
        self._workers = Workers(session, case, placement)
        self._built: dict[tuple[Settings, frozenset[Ability]], list[Path]] = {}

    @functools.cached_property
    def source(self) -> Path:
        with self._session.stopwatch("store"):
            return self._folder(self._case.model)

    @property
    def revision(self) -> str | None:
        """The hub's commit, once the model has been fetched from there."""
        return self.source.name if "source" in vars(self) and self.source.parent.name == "snapshots" else None

    @functools.cached_property
    def reference(self) -> Path:
        return self._folder(self._case.reference) if self._case.reference else self.source

    def job(self, settings: Settings, extras: frozenset[Ability] = frozenset(), weights_only: bool = False) -> Job:
        job = job_of(self._case, self._placement.device, self.source, self._served(settings))
        return replace(job, settings=settings, extras=extras, weights_only=weights_only)

    def engine(self, settings: Settings, extras: frozenset[Ability] = frozenset()) -> Path:
        """The folder that the backend loads."""
        return Path(self._case.engine) if self._case.engine else self.stages(settings, extras)[-1]

    def export(self, settings: Settings) -> Path | None:
        """The ModelOpt checkpoint, in Hugging Face's layout, that the engine is or was built from."""
        if not settings.quantized:
            return None
        built = [Path(self._case.engine)] if self._case.engine else self.stages(settings)[1:]
        for folder in reversed(built):
            if (folder / EXPORT_CONFIG).is_file() and not any(folder.glob("rank*")):
                return folder
        return self.source if settings.quant and exported_formats(self.source)[0] == settings.quant else None

    def stages(self, settings: Settings, extras: frozenset[Ability] = frozenset()) -> list[Path]:
        """The model's folder, then the result of each stage of its build."""
        if (settings, extras) not in self._built:
            with self._session.stopwatch("store"):
                self._built[settings, extras] = self._build(self.job(settings, extras))
        return self._built[settings, extras]

    def prepare(self) -> None:
        """Fetch the model, and run the first stages of its build for as long as they need no GPU."""
        self._workers.starts_ahead = False
        if not self._case.engine:
            self._weights(self.source)
            self._build(self.job(self._case.settings), only_on_cpu=True)

    def _build(self, job: Job, only_on_cpu: bool = False) -> list[Path]:
        backend, gpus = self._session.backend, self._placement.gpus
        settings, folders, origin = job.settings, [self.source], ""
        versions = self._session.versions(backend.packages(settings))
        for stage in backend.stages(job):
            if only_on_cpu and not stage.on_cpu:
                break
            texts = tuple(calibration_samples(settings.calibration_samples)) if stage.calibrates else ()
            inputs = {
                "backend": backend.name,
                "weights": origin or self._weights(self.source),
                "settings": dict(stage.inputs),
                "calibration": key_of(texts),
                "adapters": [self._weights(adapter.path) for adapter in job.adapters if stage.holds_adapters],
                "versions": versions,
                "code": self._code(*stage.code),
                "gpu": gpus[0].name if gpus and stage.tied_to_gpu else None,
            }
            request = (backend.entry, backend.arguments, stage.kind, folders[-1], replace(job, calibration=texts))
            folders.append(self._get(stage.kind, inputs, "enginegate.backends.worker:build", *request, stage=stage))
            origin = key_of(inputs)
        return folders

    @functools.cached_property
    def adapters(self) -> list[Adapter]:
        """The user's own and the model's, then the synthetic ones that the settings ask for."""
        return self._served(self._case.settings)

    def _served(self, settings: Settings) -> list[Adapter]:
        return self._given_adapters + (self.synthetic_adapters(settings.lora) if settings.lora else [])

    @functools.cached_property
    def _given_adapters(self) -> list[Adapter]:
        given = [(folder, Path(folder)) for folder in self._case.adapters]
        given += [(adapter.source, locate_adapter(adapter)) for adapter in self._case.model.adapters]
        names = [Path(source).name for source, _ in given]
        return [
            Adapter(name if names.count(name) == 1 else source, folder.resolve())
            for name, (source, folder) in zip(names, given, strict=True)
        ]

    def synthetic_adapters(self, count: int) -> list[Adapter]:
        settings = self._case.settings
        options = (self._case.model.lora_targets, count, settings.lora_rank, settings.lora_dtype)
        return self._adapters("make_adapters", *options)

    def prompt_adapter(self) -> Adapter:
        return self._adapters("make_prompt_adapter")[0]

    def _adapters(self, maker: str, *options: Any) -> list[Adapter]:
        inputs = {"weights": self._weights(self.reference), "maker": maker, "options": options} | self._maker()
        made = self._get("adapters", inputs, f"{_SYNTHETIC}:{maker}", self.reference, *options)
        return [Adapter(folder.name, folder) for folder in sorted(made.iterdir())]

    def derived(self, function: str, source: Path, *options: Any) -> Path:
        """What a worker's `module:function` makes of a folder."""
        inputs = {
            "source": self._weights(source),
            "maker": function,
            "options": options,
            "code": self._code(function.partition(":")[0]),
        }
        return self._get("derived", inputs, function, source, *options)

    def _folder(self, model: Model) -> Path:
        if not model.miniature:
            return locate(model)
        config = miniature_config(model.miniature)
        inputs = {
            "config": config,
            "text": self._session.store.digest(bundled.FOLDER.glob("*.txt")),
        } | self._maker()
        return self._get("miniatures", inputs, f"{_SYNTHETIC}:make_miniature", config)

    def _maker(self) -> dict[str, Any]:
        return {"code": self._code(_SYNTHETIC), "versions": self._session.versions(("torch", "transformers"))}

    def _weights(self, folder: Path) -> str:
        try:
            return self._session.store.digest(model_files(folder))
        except OSError as error:
            raise InputError(f"{error.filename}: cannot be read ({error.strerror}).") from None

    def _code(self, *modules: str) -> str:
        specs = [importlib.util.find_spec(module) for module in modules]
        return self._session.store.digest(Path(spec.origin) for spec in specs if spec and spec.origin)

    def _get(
        self, kind: str, inputs: dict[str, Any], function: str, *arguments: Any, stage: Stage | None = None
    ) -> Path:
        def build(out: Path) -> None:
            session, case, worker = self._session, self._case, self._workers.build(stage.gpus if stage else 1)
            if stage and not stage.on_cpu:
                session.make_room(
                    case, self._placement.gpus[: stage.gpus], build_gb(case.shape, case.settings) / stage.gpus
                )
            try:
                if stage and stage.imports:
                    session.call(case, "start-up", worker, "enginegate.launch.this_rank:import_ahead", stage.imports)
                session.call(case, "build", worker, function, *arguments, out)
            except WorkerLost as error:
                raise CheckFailed(f"the build failed: {error}") from None
            if stage and stage.spoils_worker:
                self._session.pool.end("build")

        return self._session.store.get(kind, inputs, build, self._case.model_name).path
