"""Builds and loads engines of the torch backend."""

from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers

from enginegate.backends.base import Backend
from enginegate.backends.torch.cache import Scales
from enginegate.backends.torch.engine import TorchEngine
from enginegate.backends.torch.linear import QuantizedLinear
from enginegate.backends.torch.parallel import join_ranks, splitting
from enginegate.backends.torch.ranks import LAYOUT, load_shards
from enginegate.backends.torch.runner import BatchRunner
from enginegate.contract import Job
from enginegate.launch.blame import OurLimit
from enginegate.modeling.checkpoint import make_checkpoint
from enginegate.modeling.export import Export
from enginegate.modeling.linears import replace_linears
from enginegate.modeling.loading import end_tokens, load_config, load_model, load_tokenizer

_ATTENTION_LAYERS = ("attention", "full_attention", "sliding_attention", "chunked_attention")


class TorchBackend(Backend):
    """Its one build stage converts or quantizes a checkpoint, of which each rank then loads its share."""

    def build(self, stage: str, folder: Path, job: Job, out: Path) -> None:
        make_checkpoint(folder, job.settings, job.device, job.calibration, out)

    def load(self, folder: Path, job: Job) -> TorchEngine:
        settings = job.settings
        _require_attention_only(load_config(folder))
        own_device = join_ranks(settings, job.device)
        kernels: Counter[str] = Counter()
        scales: Scales = {}
        with splitting(settings, own_device) as split_options:
            if (folder / LAYOUT).is_file():
                model = load_shards(folder, settings, **split_options)
            elif settings.quantized:
                export = Export(folder)
                model = export.skeleton(folder, settings.dtype, settings.attention, **split_options)
                _use_quantized_matrices(model, export, job.weights_only, kernels)
                if not job.weights_only:
                    scales = export.kv_scales
            else:
                model = load_model(folder, settings.dtype, settings.attention, **split_options)
        if not split_options:
            model.to(own_device)
        # Requests say how to decode. The checkpoint's own defaults would leak into beam search.
        model.generation_config = transformers.GenerationConfig()
        runner = BatchRunner(model, load_tokenizer(folder), settings, own_device, scales)
        return TorchEngine(runner, end_tokens(folder, model.config), kernels)


def _require_attention_only(config: Any) -> None:
    """This backend's cache holds keys and values, and has no place for the state of any other kind of layer."""
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    if others := sorted(set(kinds) - set(_ATTENTION_LAYERS)):
        raise OurLimit.because(f"its torch backend cannot run the {others[0]} layers of {config.model_type} models.")


def _use_quantized_matrices(model: Any, export: Export, weights_only: bool, kernels: Counter[str]) -> None:
    def quantized_linear(name: str, like: torch.Tensor, bias: torch.Tensor | None) -> QuantizedLinear:
        return QuantizedLinear(export.matrices[name], like, bias, weights_only, kernels)

    replace_linears(model, export.matrices, quantized_linear)
