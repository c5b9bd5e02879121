"""Checkpoints with one file for each rank, which record the layout that they were split for."""

import json
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file

from enginegate.backends.torch.report import local
from enginegate.backends.torch.runner import Runner
from enginegate.contract import Tokens
from enginegate.errors import InputError
from enginegate.modeling.loading import load_model
from enginegate.models.folder import read_json
from enginegate.plan.settings import Settings

LAYOUT = "layout.json"


def save_shards(runner: Runner, end_tokens: Tokens, out: Path) -> None:
    if runner.settings.quantized or runner.adapters.loads:
        raise InputError("the torch backend saves per-rank checkpoints only of unquantized engines with no adapters")
    tensors = {name: local(tensor).detach().cpu().contiguous() for name, tensor in runner.model.named_parameters()}
    save_file(tensors, _own_file(out))
    if _own_file(out).stem == "rank0":
        config = runner.model.config.to_dict()
        config.pop("distributed_config", None)
        (out / "config.json").write_text(json.dumps(config, indent=1))
        (out / LAYOUT).write_text(json.dumps(_layout(runner.settings)))
        transformers.GenerationConfig(eos_token_id=list(end_tokens)).save_pretrained(out)
        runner.tokenizer.save_pretrained(out)


def load_shards(folder: Path, settings: Settings, **options: Any) -> Any:
    if (saved := read_json(folder / LAYOUT)) != _layout(settings):
        raise InputError(f"{folder} was saved for {saved}, not {_layout(settings)}. Use the same layout.")
    model, tensors = (
        load_model(folder, settings.dtype, settings.attention, weights={}, **options),
        load_file(_own_file(folder)),
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            local(parameter).copy_(tensors[name])
    return model


def _layout(settings: Settings) -> dict[str, object]:
    return {"version": 1, "tp": settings.tp, "pp": settings.pp, "ep": settings.ep, "embedding": settings.embedding}


def _own_file(folder: Path) -> Path:
    return folder / f"rank{dist.get_rank() if dist.is_initialized() else 0}.safetensors"
