"""Suites that fit one model: only the layouts, formats and LoRA targets that its config and each backend allow."""

import ipaddress
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from enginegate.artifacts.formats import shipped_formats
from enginegate.artifacts.model_files import read_json
from enginegate.artifacts.sources import config_file
from enginegate.backends import BackendSpec, choose_backend, refusal
from enginegate.errors import InputError, unknown
from enginegate.plan.case import Case
from enginegate.plan.records import parse, spelled
from enginegate.plan.schema import FORMAT_VERSION, Model
from enginegate.plan.settings import Settings
from enginegate.plan.shape import Shape
from enginegate.tools.init.options import InitOptions

Cell = dict[str, Any]
"""Some settings of a case, by axis."""
SINGLE_GPU = "single_gpu"
PERF = "perf"
_LORA_TARGETS = {
    ("q_proj", "k_proj", "v_proj"): "llama mistral mixtral qwen2 qwen3 gemma gemma2 phi phimoe glm gptj opt",
    ("qkv_proj",): "phi3",
    ("query_key_value",): "gpt_neox falcon bloom chatglm phi3small",
    ("c_attn",): "gpt2 gpt_bigcode",
}
"""The modules that adapters change, and the model families that have them."""
_MAX_NAME = 64
"""The longest name that models.yaml takes."""
_MOST_ON_A_CPU = 1e9
"""Parameters. The engine, the reference and the control each hold them, and a hosted runner has 8 to 16 GB."""
_STAND_IN = "cpu-miniature"
"""The model that tries the pipeline on a CPU, where the real one is too large."""


@dataclass(frozen=True)
class _Recipe:
    """How one suite is made for any model."""

    description: str
    choices: Sequence[Cell]
    """The first that is legal is the smoke case, and all that are legal make the pr tier."""
    crossed_with: Cell
    """More axes for each matrix, with the values that are legal."""


_RECIPES = {
    SINGLE_GPU: _Recipe("The model on one device", [{}], {"beams": [1, 4]}),
    "multi_gpu": _Recipe("The model split across ranks", [{"tp": 2}, {"tp": 3}, {"tp": 4}, {"pp": 2}], {}),
    "fp8": _Recipe("FP8 weights and activations", [{"quant": "fp8"}], {}),
    "quantization": _Recipe("INT8 and INT4", [{"quant": name} for name in ("int4_awq", "int8_wo", "int8_sq")], {}),
    "lora": _Recipe("Several adapters and the base model in one batch", [{"lora": 3}], {}),
    PERF: _Recipe("Latency, throughput and memory", [{}], {}),
}
_FOR_A_SERVER = (SINGLE_GPU, PERF)
"""The others choose how the engine is built, which a running server has already settled."""


class Fitting:
    """The content of models.yaml (`catalogue`) and of each suite.yaml (`suites`) for one model."""

    def __init__(self, options: InitOptions) -> None:
        self._options = options
        self.only_backend = options.only_backend()
        self.server = options.server()
        names = self._suite_names()
        source = options.model
        self._file = config_file(Model(source=source))
        config = read_json(self._file)
        if config.get("quantization_config") or any(shipped_formats(self._file.parent)):
            raise InputError(f"{source} is already quantized. Name its original, or use `enginegate check`.")
        self._shape = Shape.from_config(config)
        self._large = self._shape.parameters > _MOST_ON_A_CPU and not self.server
        self.name = _model_name(source)
        self.notes: list[str] = []
        """What was left out and why, and what the user should know before the first run."""
        model = self._whereabouts(source, options.root / "suites")
        model["shape"] = self._shape.model_dump(exclude_defaults=True)
        for targets, families in _LORA_TARGETS.items():
            if self._shape.family in families.split():
                model["lora_targets"] = list(targets)
        if options.trust_remote_code:
            model["trust_remote_code"] = True
        elif config.get("auto_map"):
            self.notes.append("The model has code of its own. If it needs it, set trust_remote_code in models.yaml.")
        models = {self.name: model}
        self.suites: dict[str, dict[str, Any]] = {}
        for name in names:
            if suite := self._suite(name, alone=len(names) == 1):
                self.suites[name] = suite
        if not self.suites:
            raise InputError(f"no suite fits {source}.\n" + "\n".join(self.notes))
        if self._large:
            model["needs"] = {"gpus": 1}
            self.notes.append(f"{self.name} needs a GPU, so on a CPU it is skipped.")
        if any(cell["model"] == _STAND_IN for suite in self.suites.values() for cell in suite["smoke"]):
            models[_STAND_IN] = {"miniature": "llama"}
            self.notes.append("A miniature tries the pipeline there.")
        self.catalogue = {"version": FORMAT_VERSION, "models": models}
        self.notes += self._advice()

    def _suite_names(self) -> list[str]:
        """The suites to try, in the order of the recipes. Commas may stand between the user's names."""
        possible = _FOR_A_SERVER if self.server else tuple(_RECIPES)
        if not self._options.suites:
            return [name for name in possible if name != PERF]
        asked = [spelled(name) for name in ",".join(self._options.suites).replace(",", " ").split()]
        for name in asked or [""]:
            if name not in _RECIPES:
                raise InputError(f"--suites: {unknown('suite', name, _RECIPES)}")
            if name not in possible:
                raise InputError(
                    f"--suites: {name} chooses how the engine is built, which enginegate cannot do for a running "
                    f"server. Choose from {' and '.join(possible)}."
                )
        return [name for name in possible if name in asked]

    def _advice(self) -> Iterator[str]:
        if self.server and self.only_backend:
            dtype = self._dtype(self.only_backend)["dtype"]
            yield (
                f"The cases say that the server computes in {dtype}, and is not quantized. "
                "If that is not so, set `dtype`, `quant` or `kv_cache` in each suite.yaml."
            )
            if self._options.platforms and _is_this_machine(str(self.server.url)):
                yield "A CI runner would take the server's URL to mean itself. Give it one that it can reach."
        if self._options.platforms and self.only_backend and not self.only_backend.runs_on_cpu:
            yield "Every CI job needs a GPU. Describe your runners in suites/ci.yaml, and set ENGINEGATE_GPU to true."
        if PERF in self.suites:
            yield f"The {PERF} suite has no verdict until you have accepted some runs. README.md shows how."

    def _whereabouts(self, source: str, folder: Path) -> dict[str, Any]:
        """The fields of models.yaml that say where the model is."""
        path = Path(source).expanduser().resolve()
        if path.is_dir():
            if path.is_relative_to(folder.resolve().parent):
                return {"source": os.path.relpath(path, folder.resolve())}
            self.notes.append(f"Only this machine has {path}. For CI or an image, change its `source` in models.yaml.")
            return {"source": str(path)}
        snapshot = self._file.parent
        if snapshot.parent.name == "snapshots":  # the hub's cache names a snapshot after its revision
            return {"source": source, "revision": snapshot.name}
        return {"source": source}

    def _suite(self, name: str, alone: bool) -> dict[str, Any] | None:
        """The content of a suite.yaml. `alone` says that the repository is to have no other.

        None unless it has a case on the backend that will run it, since a suite that runs nothing does not pass.
        """
        recipe = _RECIPES[name]
        smoke = []
        matrices = []
        missing = {}
        for backend in self._options.backends():
            dtype = self._dtype(backend)
            reasons = [self._illegal(backend, dtype | choice) for choice in recipe.choices]
            legal = [choice for choice, reason in zip(recipe.choices, reasons, strict=True) if not reason]
            if not legal:
                missing[backend.name] = "; ".join(dict.fromkeys(map(str, reasons)))
                continue
            smoke.append({"model": self.name, **dtype, **legal[0], "backends": backend.name})
            if self._large and backend.runs_on_cpu and name != PERF:
                smoke.append({"model": _STAND_IN, **recipe.choices[0], "backends": backend.name})
            for values in _values_by_axis(legal):
                axes = dtype | values | self._legal_values(backend, dtype, recipe.crossed_with)
                matrices.append({"models": [self.name], "backends": backend.name, "axes": axes})
        if reason := missing.get((self.only_backend or choose_backend(None)).name):
            if self._options.suites:
                raise InputError(f"--suites: there can be no {name} suite: {reason}.")
            self.notes.append(f"There is no {name} suite: {reason}.")
            return None
        self.notes += [f"{name} has no case on {backend}: {reason}." for backend, reason in missing.items()]
        suite: dict[str, Any] = {"version": FORMAT_VERSION, "description": recipe.description}
        if name == PERF and not alone:
            suite["only_when_named"] = True  # it would keep `make smoke` red until there is a baseline
        if self.server:
            suite["server"] = self.server.model_dump(exclude_defaults=True)
        elif name != PERF:
            suite["parallel"] = True
        return suite | {"smoke": smoke, "matrices": matrices}

    def _legal_values(self, backend: BackendSpec, dtype: Cell, axes: Cell) -> Cell:
        return {
            axis: [value for value in values if not self._illegal(backend, dtype | {axis: value})]
            for axis, values in axes.items()
        }

    def _dtype(self, backend: BackendSpec) -> Cell:
        """The user's, or the backend's default for this model. A large model takes TensorRT-LLM's on every backend."""
        if self._options.dtype is not None:
            return {"dtype": parse(Settings, {"dtype": self._options.dtype}, lambda _: "--dtype").dtype}
        defaults = (choose_backend("trtllm") if self._large else backend).defaults(self._file.parent)
        return {"dtype": defaults.get("dtype", "float32")}

    def _illegal(self, backend: BackendSpec, cell: Cell) -> str | None:
        """Why the model cannot run with these settings, or None if it can."""
        settings = Settings(**cell)
        if reason := backend.known_wrong(self._shape, settings):
            return reason
        model = Model(source=self._options.model)
        case = Case(id="", suite="", model_name=self.name, model=model, shape=self._shape, settings=settings)
        return self._shape.impossible(settings) or refusal(backend, replace(case, server=self.server))


def _is_this_machine(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def _model_name(source: str) -> str:
    """The last part of a hub name or a path, made fit for case ids."""
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", Path(source).resolve().name)
    return name[:_MAX_NAME].lstrip("_.-") or "model"


def _values_by_axis(choices: Sequence[Cell]) -> Iterator[dict[str, list[Any]]]:
    """The axes of one matrix for each kind of choice, so that tp and pp, say, are not crossed."""
    for axes in dict.fromkeys(tuple(choice) for choice in choices):
        yield {axis: [choice[axis] for choice in choices if axis in choice] for axis in axes}
