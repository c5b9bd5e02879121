"""Describes transformers' config classes for the planner, which cannot import them.

    python -m enginegate.modeling.config_classes > ci/enginegate/plan/config_classes.json

It prints JSON with one line for each model type that generates text, and needs no torch.
"""

import contextlib
import dataclasses
import importlib
import inspect
import json
import re
import sys
from typing import Any

_TASKS = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM")
_NOT_A_DIMENSION = re.compile(r"token_(id|index)|_id$|^use_|^return_dict$|bias|dropout|rope_theta|rescale|pretraining")
_NAMES_ACTIVATION = re.compile(r"(^|_)act(ivation)?(_f|$)")
_MEDIA = re.compile(r"vision|visual|image|video|audio|speech|^vq_")


def describe(config_class: Any) -> dict[str, Any]:
    """What the class adds to a config.json. `plan.model_config.ConfigClass` explains the keys."""
    parts = getattr(config_class, "sub_configs", {})
    described = {
        "aliases": dict(config_class.attribute_map),
        "defaults": {name: value for name, value in _declared(config_class).items() if _is_dimension(name, value)},
        "images": any(_MEDIA.search(name) for name in parts),
    }
    # A few classes cannot be made without arguments. Their text part then has to name its own type.
    with contextlib.suppress(Exception):
        config = config_class()
        text = config.get_text_config(decoder=True)
        for name in parts:
            if getattr(config, name) is text:
                described |= {"text_key": name, "text_type": text.model_type}
    return {key: value for key, value in described.items() if value}


def _declared(config_class: Any) -> dict[str, Any]:
    """The defaults as written. Those of an instance would include values that it derived from other defaults."""
    if dataclasses.is_dataclass(config_class):
        return {field.name: field.default for field in dataclasses.fields(config_class)}
    return {name: parameter.default for name, parameter in inspect.signature(config_class).parameters.items()}


def _is_dimension(name: str, value: Any) -> bool:
    if isinstance(value, str):
        return bool(_NAMES_ACTIVATION.search(name))
    if name in ("enable_moe_block", "is_moe"):
        return isinstance(value, bool)
    return isinstance(value, int) and value > 0 and not _NOT_A_DIMENSION.search(name)


def describe_all() -> dict[str, Any]:
    """Every class of a model that generates text, and the classes of their text parts, by model type."""
    import transformers

    # With no torch, the package's attribute of this name is a stand-in that raises an error.
    modeling_auto = importlib.import_module("transformers.models.auto.modeling_auto")
    transformers.logging.set_verbosity_error()
    known = transformers.CONFIG_MAPPING
    waiting = [name for task in _TASKS for name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES", ())]
    classes: dict[str, Any] = {}
    while waiting:
        model_type = waiting.pop()
        if model_type in classes or model_type not in known:
            continue
        with contextlib.suppress(ImportError):  # a few image models' classes import torch
            classes[model_type] = describe(known[model_type])
            waiting.append(classes[model_type].get("text_type", model_type))
    return {"transformers": transformers.__version__, "classes": dict(sorted(classes.items()))}


def main() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers then starts in a second, not five
    table = describe_all()
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in table["classes"].items())
    print(f'{{"transformers": "{table["transformers"]}", "classes": {{\n{lines}\n}}}}')


if __name__ == "__main__":
    main()
