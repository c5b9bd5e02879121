"""A fixed number of adapter slots on the device, filled through peft."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from enginegate.artifacts.model_files import adapter_config
from enginegate.contract import Adapter
from enginegate.modeling.adapters import activate_adapter, load_adapter

_NO_ADAPTER = "__base__"
"""peft's name for the model alone."""


class AdapterSlots:
    """Loads adapters into a model as batches need them, and applies each to its own rows."""

    def __init__(self, model: Any, slots: int) -> None:
        self._model = model
        self._slots = slots
        self._peft: Any = None
        self.held: OrderedDict[Adapter, str] = OrderedDict()
        """peft's name for each adapter on the device, the least recently used first."""
        self.loads = 0
        self._layers: dict[str, Any] = {}
        """peft's layers, by name."""
        self._virtual: dict[Adapter, torch.Tensor | None] = {}

    def hold(self, adapters: Sequence[Adapter | None]) -> None:
        """Load the adapters of one batch, and evict the least recently used to stay within the slots."""
        for adapter in filter(None, adapters):
            if self.virtual_prompt(adapter) is not None:
                continue
            if adapter not in self.held:
                self.held[adapter] = self._load(adapter)
            self.held.move_to_end(adapter)
        while len(self.held) > self._slots:
            newest = next(reversed(self.held.values()))
            activate_adapter(self._peft, newest)
            _, oldest = self.held.popitem(last=False)
            self._peft.delete_adapter(oldest)

    def virtual_prompt(self, adapter: Adapter) -> torch.Tensor | None:
        """The embeddings that a prompt-tuning adapter puts before the prompt. They need no slot."""
        if adapter not in self._virtual:
            import peft

            embeddings = None
            if adapter_config(adapter.path).get("peft_type") == "PROMPT_TUNING":
                weights = peft.load_peft_weights(str(adapter.path), device="cpu")
                embeddings = weights.get("prompt_embeddings")
            self._virtual[adapter] = embeddings
        return self._virtual[adapter]

    @property
    def can_mix(self) -> bool:
        """Whether rows with different adapters can share a pass. Routed experts cannot tell a token's row."""
        return not any(".experts." in name or hasattr(layer, "parameter_name") for name, layer in self._layers.items())

    @contextlib.contextmanager
    def applied(self, rows: Sequence[Adapter | None]) -> Iterator[None]:
        """Give each row of the batch its own adapter, or none."""
        if self._peft is None:
            yield
            return
        names = [self.held.get(adapter, _NO_ADAPTER) if adapter else _NO_ADAPTER for adapter in rows]
        with contextlib.ExitStack() as stack:
            if self.can_mix:
                stack.enter_context(self._peft.base_model._enable_peft_forward_hooks(adapter_names=names))
                for layer in self._layers.values():
                    hook = functools.partial(_name_each_token, names)
                    stack.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            elif names[0] == _NO_ADAPTER:
                stack.enter_context(self._peft.disable_adapter())
            else:
                activate_adapter(self._peft, names[0])
            yield

    def _load(self, adapter: Adapter) -> str:
        self.loads += 1
        name = f"slot{self.loads}"
        self._peft = load_adapter(self._model, self._peft, adapter.path, name)
        self._layers = {path: module for path, module in self._model.named_modules() if hasattr(module, "lora_A")}
        return name


def _name_each_token(names: Sequence[str], layer: Any, inputs: Any, options: dict[str, Any]) -> Any:
    """peft wants an adapter for each row of a layer's input, and a shared expert's has a row for each token."""
    tokens = len(inputs[0]) // len(names)
    return inputs, options | {"adapter_names": [name for name in names for _ in range(tokens)]}
