"""Switches between the adapters that peft has loaded, in every peft that a line of TensorRT-LLM allows."""

from typing import Any


def activate_adapter(peft_model: Any, name: str) -> None:
    """Make a LoRA adapter the active one, and keep its weights frozen.

    In peft 0.18 the model's own `set_adapter` always makes them trainable. The tuner's can be told not to.
    """
    peft_model.base_model.set_adapter(name, inference_mode=True)
    peft_model.active_adapter = name
