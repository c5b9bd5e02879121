"""A fixed number of adapter slots on the device, filled through peft."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from enginegate.artifacts.model_files import adapter_config
from enginegate.contract import Adapter
from enginegate.modeling.loading import activate_adapter


class AdapterSlots:
    def __init__(self, model: Any, slots: int) -> None:
        self._model, self._slots = model, slots
        self._peft: Any = None
        self.held: OrderedDict[Adapter, str] = OrderedDict()
        self.loads = 0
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
            activate_adapter(self._peft, next(reversed(self.held.values())))
            self._peft.delete_adapter(self.held.popitem(last=False)[1])

    def virtual_prompt(self, adapter: Adapter) -> torch.Tensor | None:
        """The embeddings that a prompt-tuning adapter puts before the prompt. They need no slot."""
        if adapter not in self._virtual:
            import peft

            tuned = adapter_config(adapter.path).get("peft_type") == "PROMPT_TUNING"
            weights = peft.load_peft_weights(str(adapter.path), device="cpu") if tuned else {}
            self._virtual[adapter] = weights.get("prompt_embeddings")
        return self._virtual[adapter]

    @contextlib.contextmanager
    def applied(self, rows: Sequence[Adapter | None]) -> Iterator[None]:
        """Give each row of the batch its own adapter, or none."""
        if self._peft is None:
            yield
            return
        names = [self.held.get(adapter, "__base__") if adapter else "__base__" for adapter in rows]
        with self._peft.base_model._enable_peft_forward_hooks(adapter_names=names):
            yield

    def _load(self, adapter: Adapter) -> str:
        import peft

        self.loads += 1
        name = f"slot{self.loads}"
        if self._peft is None:
            self._peft = peft.PeftModel.from_pretrained(self._model, str(adapter.path), adapter_name=name)
        else:
            self._peft.load_adapter(str(adapter.path), adapter_name=name)
        self._peft.eval()
        return name
