"""Joins the ranks into a torch.distributed group, and has transformers split a model over it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, Store, TCPStore

from enginegate.artifacts.model_files import layer_of
from enginegate.backends.torch.splits import require_shards, require_stages
from enginegate.errors import Unsupported
from enginegate.launch import this_rank
from enginegate.modeling.loading import require_device
from enginegate.plan.settings import Settings

_GATHERING_STYLES = ("colwise_gather_output", "colwise_rep")
"""transformers' ways to split a layer that end in an all-gather."""


def join_ranks(settings: Settings, kind: str) -> torch.device:
    """Join the process group, if there are several ranks. Returns this rank's device."""
    device = require_device(kind)
    if settings.ranks == 1:
        return torch.device("cuda", 0) if kind == "cuda" else device
    rank, _ = this_rank.rank_and_size()
    if kind == "cuda":
        index = this_rank.taken.welcome.device if this_rank.taken else rank % torch.cuda.device_count()
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
    os.environ["LOCAL_RANK"] = str(device.index or 0)
    if not dist.is_initialized():
        interface = _interface_of(this_rank.taken.address) if this_rank.taken else "lo"
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        # NCCL refuses two ranks on one GPU.
        backend = "nccl" if kind == "cuda" and not shares_gpu(settings) else "gloo"
        dist.init_process_group(backend, store=_meeting(settings.ranks), rank=rank, world_size=settings.ranks)
    return device


def shares_gpu(settings: Settings) -> bool:
    """Whether some of the ranks run on the same GPU."""
    if this_rank.taken:
        return this_rank.taken.welcome.shares_gpu
    return 0 < torch.cuda.device_count() < settings.ranks


def _meeting(ranks: int) -> Store:
    """Where the ranks find each other: a file on one host, or rank 0's socket. Neither leaves a port to collide on."""
    if not this_rank.taken:
        return FileStore(str(Path(os.environ["ENGINEGATE_SCRATCH"]) / "ranks"), ranks)
    assert this_rank.taken.welcome.meeting
    # Left to open its own socket, the store would listen on every interface.
    listener = this_rank.taken.listener.detach() if this_rank.taken.listener else None
    host, port = this_rank.taken.welcome.meeting
    return TCPStore(host, port, ranks, is_master=listener is not None, master_listen_fd=listener)


def _interface_of(address: str) -> str:
    """The network interface with this address. gloo would go by the host's name, which many nodes take for loopback."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return "lo"


@contextlib.contextmanager
def splitting(settings: Settings, device: torch.device) -> Iterator[dict[str, Any]]:
    """Yields the arguments that make `from_pretrained` load only this rank's share."""
    if settings.ranks == 1:
        yield {}
        return
    from transformers.distributed import DistributedConfig, mixin

    split = mixin.apply_tensor_parallelism

    def split_own_stage(model: Any, mesh: Any, plan: dict[str, str]) -> Any:
        # transformers lists the layers to split before it drops those of other stages, then fails to find them.
        held = {name for name, module in model.named_modules() if list(module.parameters())}
        held |= {name for name, _ in model.named_parameters()}
        patterns = {name for name in plan if "*" in name}  # 5.20, the last for Python 3.10, passes these instead
        if shares_gpu(settings):
            # Splitting the embedding and the head takes a collective that crashes in gloo on CUDA tensors.
            plan = {name: style for name, style in plan.items() if name in patterns or layer_of(name) is not None}
            if gathering := [name for name, style in plan.items() if style in _GATHERING_STYLES]:
                raise Unsupported(f"ranks that share a GPU talk through gloo, which cannot gather {gathering[0]} there")
        plan = _with_embedding(model, plan, settings)
        return split(model, mesh, {name: style for name, style in plan.items() if name in held or name in patterns})

    distribute = mixin.DistributedMixin.maybe_distribute_model

    def distribute_if_sound(model: Any, *arguments: Any, **options: Any) -> Any:
        if settings.pp > 1:
            require_stages(model)
        try:
            model = distribute(model, *arguments, **options)
        except (ValueError, NotImplementedError) as error:  # it has no plan for the family, or none for these sizes
            raise Unsupported(f"transformers cannot split this model as {settings.label()}: {error}") from None
        require_shards(model, settings)
        return model

    sizes = {"tp_size": settings.tp, "pp_size": settings.pp}
    if settings.ep > 1:
        sizes["ep_size"] = settings.ep
    # transformers asks which accelerator torch was built for, not whether one is present.
    with (
        mock.patch.object(torch._C, "_get_accelerator", return_value=torch.device(device.type)),
        mock.patch.object(mixin, "apply_tensor_parallelism", split_own_stage),
        mock.patch.object(mixin.DistributedMixin, "maybe_distribute_model", staticmethod(distribute_if_sound)),
    ):
        yield {"distributed_config": DistributedConfig(**sizes)}


def _with_embedding(model: Any, plan: dict[str, str], settings: Settings) -> dict[str, str]:
    """The plan, with the input embedding split or left whole as the settings ask."""
    from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

    if settings.embedding == "auto":
        return plan
    name = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
    plan = {key: style for key, style in plan.items() if key not in (name, f"{name}.weight")}
    if settings.embedding == "whole":
        return plan
    if settings.embedding == "vocab":
        style = "embedding_rowwise"
    elif "embedding_colwise" in ALL_PARALLEL_STYLES:
        style = "embedding_colwise"
    else:
        style = "colwise_gather_output"
    return plan | {f"{name}.weight": style, name: style}
