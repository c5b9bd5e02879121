"""Builds and loads engines of the torch backend."""

from collections import Counter
from pathlib import Path

import transformers

from enginegate.backends.base import Backend
from enginegate.backends.torch.cache import Scales
from enginegate.backends.torch.engine import TorchEngine
from enginegate.backends.torch.linear import QuantizedLinear
from enginegate.backends.torch.parallel import join_ranks, splitting
from enginegate.backends.torch.ranks import LAYOUT, load_shards
from enginegate.backends.torch.runner import BatchRunner
from enginegate.contract import Job
from enginegate.modeling.checkpoint import make_checkpoint
from enginegate.modeling.export import Export
from enginegate.modeling.linears import replace_linears
from enginegate.modeling.loading import end_tokens, load_model, load_tokenizer


class TorchBackend(Backend):
    def build(self, stage: str, folder: Path, job: Job, out: Path) -> None:
        make_checkpoint(folder, job.settings, job.device, job.calibration, out)

    def load(self, folder: Path, job: Job) -> TorchEngine:
        settings, weights_only = job.settings, job.weights_only
        own_device = join_ranks(settings, job.device)
        kernels: Counter[str] = Counter()
        scales: Scales = {}
        with splitting(settings, own_device) as layout:
            if (folder / LAYOUT).is_file():
                model = load_shards(folder, settings, **layout)
            elif settings.quantized:
                export = Export(folder)
                model = export.skeleton(folder, settings.dtype, settings.attention, **layout)
                replace_linears(
                    model,
                    export.matrices,
                    lambda name, like, bias: QuantizedLinear(export.matrices[name], like, bias, weights_only, kernels),
                )
                scales = {} if weights_only else export.kv_scales
            else:
                model = load_model(folder, settings.dtype, settings.attention, **layout)
        if not layout:
            model.to(own_device)
        # Requests say how to decode. The checkpoint's own defaults would leak into beam search.
        model.generation_config = transformers.GenerationConfig()
        runner = BatchRunner(model, load_tokenizer(folder), settings, own_device, scales)
        return TorchEngine(runner, end_tokens(folder, model.config), kernels)
