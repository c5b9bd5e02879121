"""The torch backend's engine, with every forward pass made by the exported step."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
import transformers
from transformers.modeling_outputs import CausalLMOutputWithPast

from enginegate.backends.tensorrt.layout import EngineManifest, cache_names
from enginegate.backends.torch.decoding import Decoding
from enginegate.backends.torch.engine import TorchEngine
from enginegate.backends.torch.runner import BatchRunner
from enginegate.contract import Profile, RankReport, Request
from enginegate.modeling.loading import end_tokens, load_config, load_tokenizer
from enginegate.plan.settings import Settings


class StepFunction(Protocol):
    def __call__(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]: ...

    def close(self) -> None: ...


class StepModel(transformers.PreTrainedModel, transformers.GenerationMixin):  # type: ignore[misc]
    def __init__(self, config: Any, step: StepFunction, manifest: EngineManifest, device: torch.device) -> None:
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


class TensorrtEngine(TorchEngine):
    def __init__(
        self,
        folder: Path,
        manifest: EngineManifest,
        settings: Settings,
        step: StepFunction,
        device: torch.device,
        emulated: tuple[str, ...] = (),
    ) -> None:
        config = load_config(folder)
        runner = BatchRunner(StepModel(config, step, manifest, device), load_tokenizer(folder), settings, device, {})
        runner.layers = list(range(manifest.layers))
        super().__init__(runner, end_tokens(folder, config), Counter())
        self._step, self._manifest, self._emulated = step, manifest, emulated

    def admit(self, request: Request) -> Decoding:
        if request.adapter:
            raise ValueError("the tensorrt backend serves no adapters")
        row = super().admit(request)
        if len(row.prompt) > self._manifest.max_prompt:
            raise ValueError(f"a prompt of {len(row.prompt)} tokens is past the limit of {self._manifest.max_prompt}")
        return row

    def profile(self) -> Profile:
        return Profile(max_length=self._manifest.max_length, max_prompt=self._manifest.max_prompt)

    def report(self) -> RankReport:
        device = self.runner.device
        return RankReport(
            rank=0,
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
            layers=tuple(self.runner.layers),
            kv_cache_dtype=self._manifest.dtype,
            emulated=self._emulated,
        )

    def save(self, out: Path) -> None:
        raise NotImplementedError

    def close(self) -> None:
        super().close()
        self._step.close()
