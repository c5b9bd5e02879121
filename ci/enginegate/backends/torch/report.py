"""Measures what one rank really holds."""

from collections import Counter
from typing import Any

import torch
import torch.distributed as dist

from enginegate.backends.torch.parallel import shares_gpu
from enginegate.backends.torch.runner import Runner
from enginegate.contract import RankReport
from enginegate.models.folder import layer_of


def local(tensor: Any) -> torch.Tensor:
    """This rank's part of a tensor that may be split."""
    part: torch.Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return part


def report_rank(runner: Runner, kernels: Counter[str]) -> RankReport:
    model, device = runner.model, runner.device
    tensors = dict(model.named_parameters()) | {n: b for n, b in model.named_buffers() if n.endswith(".codes")}
    matrices = {
        name: local(tensor)
        for name, tensor in tensors.items()
        if tensor.ndim > 1 and layer_of(name) is not None and "lora_" not in name
    }
    fused_experts = [len(matrix) for matrix in matrices.values() if matrix.ndim == 3]
    embedding = getattr(model.get_input_embeddings(), "weight", None)

    emulated = [f"{name.removeprefix('emulated ').upper()} arithmetic" for name in kernels if "emulated" in name]
    if runner.settings.ranks > 1 and device.type == "cpu":
        emulated.append("GPUs, by CPU ranks")
    elif shares_gpu(runner.settings):
        emulated.append("GPUs, by ranks that share one")
    on_gpu = device.type == "cuda"
    return RankReport(
        rank=dist.get_rank() if dist.is_initialized() else 0,
        device=torch.cuda.get_device_name(device) if on_gpu else "CPU",
        layers=tuple(runner.layers),
        layer_bytes=sum(matrix.nbytes for matrix in matrices.values()),
        quantized_bytes=sum(matrix.nbytes for matrix in matrices.values() if matrix.element_size() == 1),
        embedding_shape=() if embedding is None else tuple(local(embedding).shape),
        experts=fused_experts[0] if fused_experts else getattr(model.config, "num_local_experts", 0),
        kv_cache_dtype="fp8" if runner.cache_dtype == torch.uint8 else str(runner.cache_dtype).removeprefix("torch."),
        kernels=dict(kernels),
        emulated=tuple(emulated),
        adapter_loads=runner.adapters.loads,
        adapters_held=len(runner.adapters.held),
    )
