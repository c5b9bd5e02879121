"""What one rank really holds: its report, and checkpoints with one file for each rank."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file

from enginegate.artifacts.model_files import read_json
from enginegate.backends.torch.parallel import shares_gpu
from enginegate.backends.torch.runner import BatchRunner
from enginegate.contract import RankReport, Tokens
from enginegate.errors import InputError
from enginegate.modeling.loading import load_model, text_layers
from enginegate.plan.settings import Settings

LAYOUT = "layout.json"
"""Marks a checkpoint that has one file for each rank, and says how it was split."""


def local(tensor: Any) -> torch.Tensor:
    """This rank's part of a tensor that may be split."""
    part: torch.Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return part


def report_rank(runner: BatchRunner, kernels: Counter[str]) -> RankReport:
    """Measure what this rank holds, on its live tensors."""
    model = runner.model
    matrices = _layer_matrices(model)
    codes_bytes = _codes_bytes(model)
    fused_experts = [len(matrix) for name, matrix in matrices.items() if matrix.ndim == 3 and "experts." in name]
    embedding = getattr(model.get_input_embeddings(), "weight", None)
    return RankReport(
        rank=_own_rank(),
        device=torch.cuda.get_device_name(runner.device) if runner.device.type == "cuda" else "CPU",
        layers=tuple(runner.layers),
        layer_bytes=codes_bytes + sum(matrix.nbytes for matrix in matrices.values()),
        quantized_bytes=codes_bytes,
        embedding_shape=() if embedding is None else tuple(local(embedding).shape),
        experts=fused_experts[0] if fused_experts else _configured_experts(model.config.get_text_config()),
        kv_cache_dtype=_cache_format(runner),
        kernels=dict(kernels),
        emulated=_emulated(runner, kernels),
        adapter_loads=runner.adapters.loads,
        adapters_held=len(runner.adapters.held),
    )


def _layer_matrices(model: Any) -> dict[str, torch.Tensor]:
    """This rank's part of each unquantized weight matrix of the decoder layers, without the adapters' own."""
    return {
        name: local(tensor)
        for prefix, layer in text_layers(model).items()
        for name, tensor in layer.named_parameters(prefix)
        if tensor.ndim > 1 and "lora_" not in name
    }


def _codes_bytes(model: Any) -> int:
    """The size of the decoder layers' quantized matrices. Several may be views of one tensor, which counts once."""
    storages = [
        local(buffer).untyped_storage()
        for layer in text_layers(model).values()
        for name, buffer in layer.named_buffers()
        if name.rpartition(".")[2].startswith("codes")
    ]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _configured_experts(config: Any) -> int:
    return getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None) or 0


def _cache_format(runner: BatchRunner) -> str:
    if runner.cache_dtype == torch.uint8:
        return "fp8"
    if runner.cache_dtype and runner.scales and runner.settings.kv_cache == "nvfp4":
        return "nvfp4"
    return str(runner.cache_dtype).removeprefix("torch.")


def _emulated(runner: BatchRunner, kernels: Counter[str]) -> tuple[str, ...]:
    emulated = [f"{name.removeprefix('emulated ').upper()} arithmetic" for name in kernels if "emulated" in name]
    if runner.settings.ranks > 1 and runner.device.type == "cpu":
        emulated.append("GPUs, by CPU ranks")
    elif shares_gpu(runner.settings):
        emulated.append("GPUs, by ranks that share one")
    if _cache_format(runner) == "nvfp4":
        emulated.append("the NVFP4 KV cache, by rounded values in the model's precision")
    if runner.traits.cache == "none":
        emulated.append("the cache, by running each sequence again at every step")
    if runner.decoded_apart:
        emulated.append("batched decoding, by a pass for each row")
    if not runner.traits.resumes:
        emulated.append("prefill from a recurrent state, by a pass for each token")
    return tuple(emulated)


def save_shards(runner: BatchRunner, end_tokens: Tokens, out: Path) -> None:
    """Write this rank's weights. Rank 0 also writes the files that all ranks share."""
    if runner.settings.quantized or runner.adapters.loads:
        raise InputError("the torch backend saves per-rank checkpoints only of unquantized engines with no adapters")
    tensors = {name: local(tensor).detach().cpu().contiguous() for name, tensor in runner.model.named_parameters()}
    save_file(tensors, _own_file(out))
    if _own_rank() == 0:
        config = runner.model.config.to_dict()
        config.pop("distributed_config", None)
        (out / "config.json").write_text(json.dumps(config, indent=1))
        (out / LAYOUT).write_text(json.dumps(_layout(runner.settings)))
        transformers.GenerationConfig(eos_token_id=list(end_tokens)).save_pretrained(out)
        runner.tokenizer.save_pretrained(out)


def load_shards(folder: Path, settings: Settings, **options: Any) -> Any:
    """The model, with the weights that `save_shards` wrote for this rank."""
    saved = read_json(folder / LAYOUT)
    if saved != _layout(settings):
        raise InputError(f"{folder} was saved for {saved}, not {_layout(settings)}. Use the same layout.")
    model = load_model(folder, settings.dtype, settings.attention, weights={}, **options)
    tensors = load_file(_own_file(folder))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            local(parameter).copy_(tensors[name])
    return model


def _layout(settings: Settings) -> dict[str, object]:
    return {"version": 1, "tp": settings.tp, "pp": settings.pp, "ep": settings.ep, "embedding": settings.embedding}


def _own_file(folder: Path) -> Path:
    return folder / f"rank{_own_rank()}.safetensors"


def _own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0
