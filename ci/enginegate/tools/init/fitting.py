"""Suites that fit one model: only the layouts, formats and LoRA targets that its config and each backend allow."""

import functools
import ipaddress
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from enginegate.artifacts.dimensions import read_shape
from enginegate.artifacts.model_files import read_json
from enginegate.artifacts.sources import config_file
from enginegate.backends import BackendSpec, choose_backend, refusal
from enginegate.errors import InputError, unknown
from enginegate.plan.case import Case
from enginegate.plan.layouts import chosen_layout
from enginegate.plan.machine import NO_NEEDS, Machine, Needs
from enginegate.plan.records import parse, spelled
from enginegate.plan.schema import FORMAT_VERSION, Model
from enginegate.plan.settings import Settings
from enginegate.plan.suite import AUTO
from enginegate.tools.init.options import InitOptions
from enginegate.tools.init.sizing import Cell, Sizing

SINGLE_GPU = "single_gpu"
_MULTI_GPU = "multi_gpu"
PERF = "perf"
_LORA_TARGETS = {
    ("q_proj", "k_proj", "v_proj"): (
        "llama mistral mixtral qwen2 qwen2_moe qwen3 qwen3_moe gemma gemma2 gemma3_text gpt_oss phi phimoe glm gptj opt"
    ),
    ("qkv_proj",): "phi3",
    ("query_key_value",): "gpt_neox falcon bloom chatglm phi3small",
    ("c_attn",): "gpt2 gpt_bigcode",
}
"""The modules that adapters change, and the model families that have them."""
_MAX_NAME = 64
"""The longest name that models.yaml takes."""
_MOST_ON_A_CPU = 1e9
"""Parameters. The engine, the reference and the control each hold them, and a hosted runner has 8 to 16 GB."""
_REASONS_SHOWN = 4
_STAND_IN = "cpu-miniature"
"""The model that tries the pipeline on a CPU, where the real one is too large."""
_LINES = ("1.2", "1.3")
"""The lines of TensorRT-LLM for which cases may be written. The first that takes the model is used."""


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
    _MULTI_GPU: _Recipe("The model split across ranks", [{"tp": 2}], {}),  # and all of `Sizing.splits`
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
        if self.server and options.machine:
            raise InputError("--machine is for engines that enginegate starts. A running server has its own GPUs.")
        names = self._suite_names()
        source = options.model
        self._file = config_file(Model(source=source))
        config = read_json(self._file)
        self._shape = read_shape(self._file.parent)
        self._large = self._shape.parameters > _MOST_ON_A_CPU and not self.server
        self.name = _model_name(source)
        self.notes: list[str] = []
        """What was left out and why, and what the user should know before the first run."""
        backends = (choose_backend("trtllm"), *options.backends())
        self._defaults = {backend.name: backend.for_line(_LINES[0]).defaults(self._file.parent) for backend in backends}
        half = self._usual_cell(backends[0])
        self._sizing = Sizing(self._shape, self._shape.adopted(Settings(**half)), options.machine)
        self._sized = bool(self._large or options.machine)
        """Whether cases must fit a machine. A small model fits any, if only on its CPU."""
        self.machine = self._sizing.name if self._sized else None
        """The machine that the smoke cases were fitted to, as `--machine` describes one."""
        self.line = self._first_line()
        """The line of TensorRT-LLM for which its cases are written."""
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

    def _first_line(self) -> str:
        backend = choose_backend("trtllm")
        settings = self._shape.adopted(Settings(**self._usual_cell(backend)))
        lines = (backend.planned_line() or _LINES[0], *_LINES)
        return next((line for line in lines if not backend.for_line(line).unsupported(self._shape, settings)), lines[0])

    def _advice(self) -> Iterator[str]:
        if self._large:
            other = "" if self._options.machine else " For other GPUs, give --machine."
            yield f"{self.name} has {self._sizing}. Its smoke cases fit {self.machine}.{other}"
        if self._shape.quantized:
            yield f"{self.name} is judged as shipped. To judge its quality too, give it a `reference` in models.yaml."
        if self._shape.images:
            yield f"Only the text of {self.name} is tested, and no images, sound or video."
        if self.line != _LINES[0] and "trtllm" in [backend.name for backend in self._options.backends()]:
            yield f"The trtllm cases are for TensorRT-LLM {self.line}. To plan them elsewhere, give --line {self.line}."
        if self.server and self.only_backend:
            dtype = self._usual_cell(self.only_backend)["dtype"]
            quantized = f"has {self._shape.quant} weights" if self._shape.quant else "is not quantized"
            yield (
                f"The cases say that the server computes in {dtype}, and {quantized}. "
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
        stand_ins = []
        for declared in self._options.backends():
            backend = declared.for_line(self.line)
            if self._large and backend.runs_on_cpu and name != PERF:
                stand_ins.append({"model": _STAND_IN, **recipe.choices[0], "backends": backend.name})
            usual = self._usual_cell(backend)
            choices = self._choices(name)
            reasons = [self._illegal(backend, usual | choice, self._sizing.machine) for choice in choices]
            if all(reasons):
                missing[backend.name] = "; ".join(list(dict.fromkeys(map(str, reasons)))[:_REASONS_SHOWN])
                continue
            smoke.append({"model": self.name, **usual, **choices[reasons.index(None)], "backends": backend.name})
            legal = [choice for choice in choices if self._fits_somewhere(backend, usual | choice)]
            for values in _values_by_axis(legal):
                axes = usual | values | self._legal_values(backend, usual, recipe.crossed_with)
                matrices.append({"models": [self.name], "backends": backend.name, "axes": axes})
        reason = missing.get((self.only_backend or choose_backend(None)).name)
        if reason and not (smoke and stand_ins):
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
        return suite | {"smoke": smoke + stand_ins, "matrices": matrices}

    def _choices(self, suite: str) -> list[Cell]:
        """The cases to try in a suite, on as many GPUs as the model needs."""
        if suite == _MULTI_GPU:
            return self._sizing.splits(self._large)
        split = self._sizing.least_split() if self._large and suite != SINGLE_GPU else {}
        return [choice | split for choice in _RECIPES[suite].choices]

    def _legal_values(self, backend: BackendSpec, usual: Cell, axes: Cell) -> Cell:
        return {
            axis: [value for value in values if self._fits_somewhere(backend, usual | {axis: value})]
            for axis, values in axes.items()
        }

    def _usual_cell(self, backend: BackendSpec) -> Cell:
        """The settings that all of a backend's cases share: the dtype, and the runtime if the model needs one.

        The dtype is the user's, or the backend's default. A large model takes TensorRT-LLM's on every backend.
        """
        defaults = self._defaults[backend.name]
        if self._options.dtype is not None:
            dtype = parse(Settings, {"dtype": self._options.dtype}, lambda _: "--dtype").dtype
        else:
            dtype = (self._defaults["trtllm"] if self._large else defaults).get("dtype", "float32")
        return {"dtype": dtype} | ({"runtime": defaults["runtime"]} if "runtime" in defaults else {})

    def _fits_somewhere(self, backend: BackendSpec, cell: Cell) -> bool:
        return any(not self._illegal(backend, cell, machine) for machine in self._sizing.machines)

    def _illegal(self, backend: BackendSpec, cell: Cell, machine: Machine) -> str | None:
        """Why the model cannot run on a machine with these settings, or None if it can."""
        if "quant" in cell and self._shape.quantized:
            return "the checkpoint is already quantized, and every suite runs it as it is"
        if "quant" in cell and self._large and self._sizing.needs_split:
            return "enginegate quantizes on one GPU, which cannot hold this model. Name a quantized checkpoint of it"
        automatic = [axis for axis, value in cell.items() if value == AUTO]
        case = Case(
            id="",
            suite="",
            model_name=self.name,
            model=Model(source=self._options.model),
            shape=self._shape,
            settings=self._shape.adopted(Settings(**cell | dict.fromkeys(automatic, 1))),
            needs=Needs(gpus=1) if self._large else NO_NEEDS,
            server=self.server,
        )
        case, impossible = chosen_layout(case, automatic, machine, functools.partial(refusal, backend))
        if reason := backend.known_wrong(self._shape, case.settings) or impossible or refusal(backend, case):
            return reason
        skip = backend.place(case, machine).skip if self._sized else None
        return skip and skip.replace("this machine", str(self.machine))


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
    single = [choice for choice in choices if len(choice) == 1]
    for choice in choices:
        if len(choice) != 1:  # its values belong together
            yield {axis: [value] for axis, value in choice.items()}
    for axis in dict.fromkeys(axis for choice in single for axis in choice):
        yield {axis: [choice[axis] for choice in single if axis in choice]}
