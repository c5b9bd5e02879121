"""Gets a case's model, engine and adapters from the store, and names everything that each depends on."""

import functools
import importlib.util
from pathlib import Path
from typing import Any

from enginegate import data
from enginegate.contract import Adapter
from enginegate.errors import CheckFailed, InputError
from enginegate.harness.session import Session
from enginegate.launch.worker import WorkerLost
from enginegate.models.folder import model_files
from enginegate.models.miniatures import miniature_config
from enginegate.models.sources import locate
from enginegate.plan.case import Case
from enginegate.plan.placement import Placement
from enginegate.plan.schema import Model
from enginegate.plan.settings import Settings

_SYNTHETIC = "enginegate.modeling.synthetic"


class Artifacts:
    def __init__(self, session: Session, case: Case, placement: Placement) -> None:
        self._session, self._case, self._placement = session, case, placement

    @functools.cached_property
    def source(self) -> Path:
        return self._folder(self._case.model)

    @functools.cached_property
    def reference(self) -> Path:
        return self._folder(self._case.reference) if self._case.reference else self.source

    def engine(self, settings: Settings) -> Path:
        session, backend, gpus = self._session, self._session.backend, self._placement.gpus
        versions = session.versions(backend.packages(settings))
        if self._case.engine:
            return Path(self._case.engine)
        texts = data.calibration_text()
        calibration = texts[: settings.calibration_samples] if settings.quantized else []
        inputs = {
            "backend": backend.name,
            "weights": self._weights(self.source),
            "settings": backend.build_inputs(settings),
            "calibration": calibration,
            "versions": versions,
            "code": self._code(*backend.build_code),
            # Calibration runs on the device, and its arithmetic ends up in the scales.
            "gpu": gpus[0].name if gpus and settings.quantized else None,
        }
        request = (
            backend.entry,
            backend.arguments,
            self.source,
            settings,
            self._placement.device,
            calibration,
        )
        return self._get("checkpoints", inputs, "enginegate.backends.host:build", *request)

    @functools.cached_property
    def adapters(self) -> list[Adapter]:
        """The user's own, then the synthetic ones that the settings ask for."""
        own = [Path(folder) for folder in self._case.adapters]
        names = [folder.name for folder in own]
        named = [
            Adapter(folder.name if names.count(folder.name) == 1 else str(folder), folder.resolve()) for folder in own
        ]
        return named + (self.synthetic_adapters(self._case.settings.lora) if self._case.settings.lora else [])

    def synthetic_adapters(self, count: int) -> list[Adapter]:
        return self._adapters("make_adapters", self._case.model.lora_targets, count)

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
            "text": self._session.store.digest(data.FOLDER.glob("*.txt")),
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

    def _get(self, kind: str, inputs: dict[str, Any], function: str, *arguments: Any) -> Path:
        def build(out: Path) -> None:
            try:
                self._session.build_worker(self._placement).call(function, *arguments, out, timeout=self._case.timeout)
            except WorkerLost as error:
                raise CheckFailed(f"the build failed: {error}") from None

        return self._session.store.get(kind, inputs, build).path
