"""Runs a model that is larger than the GPU: each matrix visits the GPU only while it is used.

accelerate's offloading leaves placeholder tensors behind, into which peft cannot load an adapter.
"""

from typing import Any

import torch
from torch import nn

from enginegate.contract import Venue
from enginegate.modeling.linears import is_router

WEIGHT_SHARE = 0.6
"""Weights stay on the GPU only if they leave the rest of the free memory to activations and logits."""


def fits(size: int, venue: Venue, once_freed: int = 0) -> bool:
    """Whether so many bytes of weights may stay on the device."""
    if venue.device == "cpu":
        return True
    room = torch.cuda.mem_get_info()[0]
    if venue.memory_bytes:
        room = min(room, venue.memory_bytes - torch.cuda.memory_reserved())
    return size <= WEIGHT_SHARE * (room + once_freed)


def stream(model: nn.Module, device: torch.device) -> None:
    """Safe to call again after modules have been added."""
    for module in model.modules():
        if not is_router(module) and any(parameter.ndim > 1 for parameter in module.parameters(recurse=False)):
            if _fetch not in module._forward_pre_hooks.values():
                module.__dict__["_streams_to"] = device
                module.register_forward_pre_hook(_fetch)
                module.register_forward_hook(_release, always_call=True)
        else:
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                tensor.data = tensor.data.to(device)


def _fetch(module: Any, _: Any) -> None:
    module.__dict__["_at_home"] = home = dict(module._parameters)
    module._parameters.update({name: p.to(module._streams_to) for name, p in home.items() if p is not None})


def _release(module: Any, *_: Any) -> None:
    module._parameters.update(module._at_home)
