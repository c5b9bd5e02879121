"""Builds and loads engines of the torch backend."""

from collections import Counter
from pathlib import Path

import transformers

from enginegate.backends.base import Backend
from enginegate.backends.torch.cache import Scales
from enginegate.backends.torch.engine import TorchEngine
from enginegate.backends.torch.linear import use_quantized_linears
from enginegate.backends.torch.parallel import join_ranks, splitting
from enginegate.backends.torch.ranks import LAYOUT, load_shards
from enginegate.backends.torch.runner import BatchRunner
from enginegate.contract import Job
from enginegate.modeling.checkpoint import make_checkpoint
from enginegate.modeling.deferred import deferred_model
from enginegate.modeling.export import unit_kv_scales
from enginegate.modeling.loading import end_tokens, load_model, load_tokenizer
from enginegate.modeling.weights import open_checkpoint


class TorchBackend(Backend):
    """Its one build stage converts or quantizes a checkpoint, of which each rank then loads its share."""

    def build(self, stage: str, folder: Path, job: Job, out: Path) -> None:
        make_checkpoint(folder, job.settings, job.device, job.calibration, out)

    def load(self, folder: Path, job: Job) -> TorchEngine:
        settings = job.settings
        own_device = join_ranks(settings, job.device)
        kernels: Counter[str] = Counter()
        scales: Scales = {}
        with splitting(settings, own_device) as split_options:
            if (folder / LAYOUT).is_file():
                model = load_shards(folder, settings, **split_options)
            elif settings.quantized:
                checkpoint = open_checkpoint(folder)
                model = deferred_model(folder, checkpoint, settings.dtype, settings.attention, True, **split_options)
                use_quantized_linears(model, own_device, job.weights_only, kernels)
                if settings.kv_cache and not job.weights_only:
                    layers = range(model.config.get_text_config().num_hidden_layers)
                    scales = unit_kv_scales(layers) | checkpoint.kv_scales
            else:
                # Straight to the GPU, so that the host never holds the whole model.
                where = {"device_map": own_device} if own_device.type == "cuda" else {}
                model = load_model(folder, settings.dtype, settings.attention, **(split_options or where))
        if not split_options:
            model.to(own_device)
        # Requests say how to decode. The checkpoint's own defaults would leak into beam search.
        model.generation_config = transformers.GenerationConfig()
        runner = BatchRunner(model, load_tokenizer(folder), settings, own_device, scales)
        return TorchEngine(runner, end_tokens(folder, model.config), kernels)
