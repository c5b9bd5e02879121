"""Gives a mixture of experts one linear layer for each matrix, so that an older ModelOpt can quantize it.

transformers 5 fuses a layer's experts into two tensors. ModelOpt 0.42, which is what installs beside TensorRT-LLM 1.3,
does not look into those: it refuses to export some families, and leaves the experts of the others unquantized.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from enginegate.modeling.linears import EXPERT, EXPERT_ROLES


class Expert(nn.Module):
    """One gated MLP. Its layers have the checkpoint's names, which the export then keeps."""

    def __init__(self, fused: Any, index: int, names: Mapping[str, str]) -> None:
        super().__init__()
        self._names = names
        self.activation = fused.act_fn
        gate, up = fused.gate_up_proj[index].chunk(2)
        self.add_module(names["gate"], _linear(gate))
        self.add_module(names["up"], _linear(up))
        self.add_module(names["down"], _linear(fused.down_proj[index]))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        gate, up, down = (self.get_submodule(self._names[role]) for role in ("gate", "up", "down"))
        output: torch.Tensor = down(self.activation(gate(hidden)) * up(hidden))
        return output


class ExpertList(nn.ModuleList):
    """A layer's experts. It is called like the fused experts, and can be walked like the list that ModelOpt expects."""

    def forward(self, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        total = torch.zeros_like(hidden)
        for index, expert in enumerate(self):
            # Every expert sees every token, so that one which the router never picks is still calibrated.
            output = expert(hidden)
            tokens, places = torch.where(chosen == index)
            weighted = output[tokens] * weights[tokens, places, None]
            total.index_add_(0, tokens, weighted.to(total.dtype))
        return total


def unfuse_experts(model: Any) -> None:
    """Replace, in place, the fused experts whose matrices the family's checkpoints store one by one."""
    paths = [path for path, module in model.named_modules() if _is_fused(path, module)]
    for path in paths:
        fused = model.get_submodule(path)
        names = _stored_names(model, path)
        if not names:
            continue
        count = len(fused.down_proj)
        block = model.get_submodule(path.removesuffix(".experts"))
        block.experts = ExpertList(Expert(fused, index, names) for index in range(count))
        # ModelOpt reads these from the block while it calibrates. transformers 5 moved them to the router.
        block.num_experts = count
        if not hasattr(block, "top_k"):
            block.top_k = count
    model.eval()


def _is_fused(path: str, module: nn.Module) -> bool:
    return path.endswith(".experts") and hasattr(module, "gate_up_proj")


def _stored_names(model: Any, path: str) -> dict[str, str]:
    """What a checkpoint calls an expert's gate, up and down matrices. Empty if it stores them fused."""
    from transformers.core_model_loading import revert_weight_conversion

    shapes = {name: weight.to("meta") for name, weight in model.get_submodule(path).named_parameters(prefix=path)}
    names = {}
    for key in revert_weight_conversion(model, shapes):
        if expert := EXPERT.fullmatch(key.removesuffix(".weight")):
            names[EXPERT_ROLES[expert["matrix"]]] = expert["matrix"]
    return names


def _linear(weight: torch.Tensor) -> nn.Linear:
    outputs, inputs = weight.shape
    linear = nn.Linear(inputs, outputs, bias=False, device="meta")
    # A copy, because a checkpoint cannot hold views of one tensor.
    linear.weight = nn.Parameter(weight.clone(), requires_grad=False)
    return linear
