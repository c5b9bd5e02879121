"""Suites that fit one model: only the layouts, formats and LoRA targets that its config and each backend allow."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from enginegate.artifacts.model_files import exported_formats, read_json
from enginegate.artifacts.sources import config_file
from enginegate.backends import BackendSpec, choose_backend
from enginegate.errors import InputError
from enginegate.plan.schema import FORMAT_VERSION, Model
from enginegate.plan.settings import Settings
from enginegate.plan.shape import Shape

Cell = dict[str, Any]
"""Some settings of a case, by axis."""
_BACKENDS = ("torch", "trtllm")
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
    """More axes for each matrix."""


_RECIPES = {
    "single_gpu": _Recipe("The model on one device", [{}], {"beams": [1, 4]}),
    "multi_gpu": _Recipe("The model split across ranks", [{"tp": 2}, {"tp": 3}, {"tp": 4}, {"pp": 2}], {}),
    "fp8": _Recipe("FP8 weights and activations", [{"quant": "fp8"}], {}),
    "quantization": _Recipe("INT8 and INT4", [{"quant": name} for name in ("int4_awq", "int8_wo", "int8_sq")], {}),
    "lora": _Recipe("Several adapters and the base model in one batch", [{"lora": 3}], {}),
}


class Fitting:
    """The content of models.yaml (`catalogue`) and of each suite.yaml (`suites`) for one model."""

    def __init__(self, source: str, folder: Path, trust_remote_code: bool) -> None:
        """`folder` is where models.yaml will be."""
        self._file = config_file(Model(source=source))
        config = read_json(self._file)
        if config.get("quantization_config") or any(exported_formats(self._file.parent)):
            raise InputError(f"{source} is already quantized. Name its original, or use `enginegate check`.")
        self._shape = Shape.from_config(config)
        self._large = self._shape.parameters > _MOST_ON_A_CPU
        self.name = _model_name(source)
        self.notes: list[str] = []
        """What was left out, and why."""
        model = self._whereabouts(source, folder)
        model["shape"] = self._shape.model_dump(exclude_defaults=True)
        for targets, families in _LORA_TARGETS.items():
            if self._shape.family in families.split():
                model["lora_targets"] = list(targets)
        if trust_remote_code:
            model["trust_remote_code"] = True
        elif config.get("auto_map"):
            self.notes.append("The model has code of its own. If it needs it, set trust_remote_code in models.yaml.")
        models = {self.name: model}
        if self._large:
            model["needs"] = {"gpus": 1}
            models[_STAND_IN] = {"miniature": "llama"}
            self.notes.append(f"{self.name} needs a GPU. On a CPU it is skipped, and a miniature tries the pipeline.")
        self.catalogue = {"version": FORMAT_VERSION, "models": models}
        self.suites: dict[str, dict[str, Any]] = {}
        for name in _RECIPES:
            if suite := self._suite(name):
                self.suites[name] = suite
        if not self.suites:
            raise InputError(f"no suite fits {source}.\n" + "\n".join(self.notes))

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

    def _suite(self, name: str) -> dict[str, Any] | None:
        """The content of a suite.yaml.

        None unless it has a case on this machine's backend, since a suite that runs nothing does not pass.
        """
        recipe = _RECIPES[name]
        smoke = []
        matrices = []
        missing = {}
        for backend in map(choose_backend, _BACKENDS):
            dtype = self._dtype(backend)
            reasons = [self._illegal(backend, dtype | choice) for choice in recipe.choices]
            legal = [choice for choice, reason in zip(recipe.choices, reasons, strict=True) if not reason]
            if not legal:
                missing[backend.name] = "; ".join(dict.fromkeys(map(str, reasons)))
                continue
            smoke.append({"model": self.name, **dtype, **legal[0], "backends": backend.name})
            for values in _values_by_axis(legal):
                axes = dtype | values | recipe.crossed_with
                matrices.append({"models": [self.name], "backends": backend.name, "axes": axes})
        if reason := missing.get(choose_backend(None).name):
            self.notes.append(f"There is no {name} suite: {reason}.")
            return None
        self.notes += [f"{name} has no case on {backend}: {reason}." for backend, reason in missing.items()]
        if self._large:
            smoke.append({"model": _STAND_IN, **recipe.choices[0], "backends": "torch"})
        return {
            "version": FORMAT_VERSION,
            "description": recipe.description,
            "parallel": True,
            "smoke": smoke,
            "matrices": matrices,
        }

    def _dtype(self, backend: BackendSpec) -> Cell:
        """The backend's default for this model. A large model takes TensorRT-LLM's on every backend."""
        defaults = (choose_backend("trtllm") if self._large else backend).defaults(self._file.parent)
        return {"dtype": defaults.get("dtype", "float32")}

    def _illegal(self, backend: BackendSpec, cell: Cell) -> str | None:
        """Why the model cannot run with these settings, or None if it can."""
        settings = Settings(**cell)
        if reason := backend.known_wrong(self._shape, settings):
            return reason
        return self._shape.impossible(settings) or backend.unsupported(self._shape, settings)


def _model_name(source: str) -> str:
    """The last part of a hub name or a path, made fit for case ids."""
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", Path(source).resolve().name)
    return name[:_MAX_NAME].lstrip("_.-") or "model"


def _values_by_axis(choices: Sequence[Cell]) -> Iterator[dict[str, list[Any]]]:
    """The axes of one matrix for each kind of choice, so that tp and pp, say, are not crossed."""
    for axes in dict.fromkeys(tuple(choice) for choice in choices):
        yield {axis: [choice[axis] for choice in choices if axis in choice] for axis in axes}
