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
    """Runs the exported step on its inputs by name: a TensorRT engine, or ONNX Runtime in its place."""

    def __call__(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]: ...

    def close(self) -> None: ...


class StepModel(transformers.PreTrainedModel, transformers.GenerationMixin):  # type: ignore[misc]
    """Makes the exported step look like a transformers model, so that the torch backend's runner can drive it."""

    def __init__(self, config: Any, step: StepFunction, manifest: EngineManifest, device: torch.device) -> None:
        super().__init__(config)
        self.step = step
        self.manifest = manifest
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
        batch, length = input_ids.shape
        cache = past_key_values
        past = [part for pair in cache.stored() for part in pair]
        if not past:
            past = [self.empty.new_empty(batch, heads, 0, size) for heads, size in self.manifest.cache]
        if attention_mask is None:
            attention_mask = input_ids.new_ones(batch, past[0].shape[-2] + length)
        inputs = {"input_ids": input_ids, "position_ids": position_ids, "attention_mask": attention_mask}
        inputs |= zip(cache_names("past", self.manifest.layers), past, strict=True)
        logit_rows = torch.arange(length, device=input_ids.device)[-logits_to_keep:]

        if length == 1 or batch == 1:
            outputs = self.step(inputs | {"logit_rows": logit_rows})
        else:
            # The engine prefills one row at a time, and beam search starts with a row for each beam.
            outputs = self._step_each_row(inputs, logit_rows)

        present = [outputs[name] for name in cache_names("present", self.manifest.layers)]
        for layer, (keys, values) in enumerate(zip(present[::2], present[1::2], strict=True)):
            if layer < len(cache.layers):
                cache.layers[layer].keys = keys
                cache.layers[layer].values = values
            else:
                cache.update(keys, values, layer)
        return CausalLMOutputWithPast(logits=outputs["logits"], past_key_values=cache)

    def _step_each_row(self, inputs: Mapping[str, torch.Tensor], logit_rows: torch.Tensor) -> dict[str, torch.Tensor]:
        parts = []
        for row in range(len(inputs["input_ids"])):
            row_inputs = {name: tensor[row : row + 1] for name, tensor in inputs.items()}
            parts.append(self.step(row_inputs | {"logit_rows": logit_rows}))
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


class TensorrtEngine(TorchEngine):
    """A TorchEngine over a StepModel, held to the limits that the engine was built with."""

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
        model = StepModel(config, step, manifest, device)
        runner = BatchRunner(model, load_tokenizer(folder), settings, device, scales={})
        runner.layers = list(range(manifest.layers))
        super().__init__(runner, end_tokens(folder, config), Counter())
        self._step = step
        self._manifest = manifest
        self._emulated = emulated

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
