"""Presents the exported step as a transformers model, so that the torch backend's decoding can drive it."""

from collections.abc import Mapping
from typing import Any, Protocol

import torch
import transformers
from transformers.modeling_outputs import CausalLMOutputWithPast

from enginegate.backends.tensorrt.layout import Manifest, cache_names


class Step(Protocol):
    def __call__(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]: ...

    def close(self) -> None: ...


class StepModel(transformers.PreTrainedModel, transformers.GenerationMixin):  # type: ignore[misc]
    def __init__(self, config: Any, step: Step, manifest: Manifest, device: torch.device) -> None:
        super().__init__(config)
        self.step, self.manifest = step, manifest
        # transformers reads a model's device and dtype from its first parameter.
        empty = torch.empty(0, dtype=getattr(torch, manifest.dtype), device=device)
        self.empty = torch.nn.Parameter(empty, requires_grad=False)
        self.generation_config = transformers.GenerationConfig()

    def forward(
        self,
        input_ids: torch.Tensor,
        position_ids: torch.Tensor,
        past_key_values: Any,
        attention_mask: torch.Tensor | None = None,
        logits_to_keep: int = 0,
        **_: Any,
    ) -> Any:
        (batch, length), cache, layers = input_ids.shape, past_key_values, self.manifest.layers
        past = [part for pair in cache.stored() for part in pair]
        past = past or [self.empty.new_empty(batch, heads, 0, size) for heads, size in self.manifest.cache]
        if attention_mask is None:
            attention_mask = input_ids.new_ones(batch, past[0].shape[-2] + length)
        inputs = {"input_ids": input_ids, "position_ids": position_ids, "attention_mask": attention_mask}
        inputs |= zip(cache_names("past", layers), past, strict=True)
        kept = torch.arange(length, device=input_ids.device)[-logits_to_keep:]
        # The engine prefills one row at a time, and beam search starts with a row for each beam.
        groups = [slice(None)] if length == 1 else [slice(row, row + 1) for row in range(batch)]
        parts = [self.step({name: t[rows] for name, t in inputs.items()} | {"logit_rows": kept}) for rows in groups]
        outputs = parts[0] if len(parts) == 1 else {name: torch.cat([p[name] for p in parts]) for name in parts[0]}
        present = [outputs[name] for name in cache_names("present", layers)]
        for layer, (keys, values) in enumerate(zip(present[::2], present[1::2], strict=True)):
            if layer < len(cache.layers):
                cache.layers[layer].keys, cache.layers[layer].values = keys, values
            else:
                cache.update(keys, values, layer)
        return CausalLMOutputWithPast(logits=outputs["logits"], past_key_values=cache)
