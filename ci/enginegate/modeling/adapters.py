"""Loads LoRA adapters through peft, for the reference and for the torch backend."""

from pathlib import Path
from typing import Any

import torch

from enginegate.artifacts.model_files import CHANGES_THE_BASE
from enginegate.errors import InputError
from enginegate.modeling.deferred import Deferred


def load_adapter(model: Any, peft_model: Any, folder: Path, name: str) -> Any:
    """Add an adapter to the model, and return peft's wrapper of it. `peft_model` is None for the first adapter.

    An adapter that changes the model's own weights as it loads is refused. It would change every other request's
    answer, and would do so in the reference too, so that both would be wrong and agree.
    """
    import peft

    before = _checksums(model)
    if peft_model is None:
        peft_model = peft.PeftModel.from_pretrained(model, str(folder), adapter_name=name)
    else:
        peft_model.load_adapter(str(folder), adapter_name=name)
    after = _checksums(model)
    for weight, checksum in before.items():
        if after.get(weight) != checksum:
            raise InputError(f"{folder} {CHANGES_THE_BASE}. Merge it into the model, and check the merged model.")
    return peft_model.eval()


def activate_adapter(peft_model: Any, name: str) -> None:
    """Make a LoRA adapter the active one, and keep its weights frozen.

    In peft 0.18 the model's own `set_adapter` always makes them trainable. The tuner's can be told not to.
    """
    peft_model.base_model.set_adapter(name, inference_mode=True)
    peft_model.active_adapter = name


def _checksums(model: Any) -> dict[int, str]:
    """By the identity of each parameter, since peft renames those that it wraps. As text, so that NaN equals NaN."""
    checksums = {}
    for weight in model.parameters():
        values = getattr(weight, "_local_tensor", weight)  # this rank's share of a split one
        if not values.is_meta and not isinstance(values, Deferred) and values.element_size() > 1:
            checksums[id(weight)] = repr(values.sum(dtype=torch.float32).item())
    return checksums
