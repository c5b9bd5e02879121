"""The torch backend's engine, with every forward pass made by the exported step."""

from collections import Counter
from pathlib import Path

import torch

from enginegate.backends.tensorrt.layout import Manifest
from enginegate.backends.tensorrt.model import Step, StepModel
from enginegate.backends.torch.engine import TorchEngine
from enginegate.backends.torch.runner import Runner
from enginegate.backends.torch.sequence import Decoding
from enginegate.contract import Profile, RankReport, Request
from enginegate.modeling.loading import end_tokens, load_config, load_tokenizer
from enginegate.plan.settings import Settings


class TensorrtEngine(TorchEngine):
    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        settings: Settings,
        step: Step,
        device: torch.device,
        emulated: tuple[str, ...] = (),
    ) -> None:
        config = load_config(folder)
        runner = Runner(StepModel(config, step, manifest, device), load_tokenizer(folder), settings, device, {})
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
