"""Finds and replaces a model's linear layers by the names that its checkpoint gives them."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from enginegate.artifacts.model_files import layer_of

# transformers 5 fuses all of a layer's experts into two tensors, but checkpoints still name each matrix.
EXPERT = re.compile(r"(?P<layer>.+)\.\w+\.experts\.(?P<index>\d+)\.(?P<matrix>\w+)")
EXPERT_ROLES = {"w1": "gate", "w3": "up", "w2": "down", "gate_proj": "gate", "up_proj": "up", "down_proj": "down"}

MakeLinear = Callable[[str, torch.Tensor, torch.Tensor | None], nn.Module]
"""Takes the checkpoint's name, the weight as (outputs, inputs), and the bias."""


def is_router(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Router")


def is_linear(module: nn.Module) -> bool:
    return (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D") and not is_router(module)


def matrix_of(module: Any) -> torch.Tensor:
    """A linear layer's weight as (outputs, inputs)."""
    weight: torch.Tensor = module.weight.detach()
    return weight if isinstance(module, nn.Linear) else weight.T  # GPT-2's Conv1D stores it transposed


class SeparateExperts(nn.Module):
    """Stands in for fused experts, with one linear layer for each matrix."""

    def __init__(self, fused: Any) -> None:
        super().__init__()
        self.activation = fused.act_fn
        self.num_experts = fused.num_experts
        self.matrices = nn.ModuleDict()

    def forward(self, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        total = torch.zeros_like(hidden)
        for expert in chosen.unique().tolist():
            gate, up, down = (self.matrices[f"{role}{expert}"] for role in ("gate", "up", "down"))
            tokens, places = torch.where(chosen == expert)
            output = down(self.activation(gate(hidden[tokens])) * up(hidden[tokens]))
            total.index_add_(0, tokens, (output * weights[tokens, places, None]).to(total.dtype))
        return total


def layer_matrices(model: Any) -> list[str]:
    """The names of the matrices that a recipe quantizes: those of the decoder layers, without routers."""
    names = []
    for name, module in model.named_modules():
        if name.endswith(".mlp.experts") and hasattr(module, "gate_up_proj"):
            roles = ("gate_proj", "up_proj", "down_proj")
            names += [f"{name}.{index}.{role}" for index in range(module.num_experts) for role in roles]
        elif is_linear(module) and layer_of(name) is not None and not name.endswith(("gate", "router")):
            names.append(name)
    return names


def find_linears(model: Any, names: Iterable[str]) -> Iterator[tuple[str, torch.Tensor, torch.Tensor | None]]:
    """Each named layer that this model holds (a pipeline stage lacks some), with its weight and bias."""
    modules = dict(model.named_modules())
    for name in names:
        if name in modules:
            yield name, matrix_of(modules[name]), modules[name].bias
        elif expert := EXPERT.fullmatch(name):
            fused = modules.get(_fused_path(expert))
            if fused is None:
                continue
            index = int(expert["index"])
            gate, up = fused.gate_up_proj[index].chunk(2)
            matrices = {"gate": gate, "up": up, "down": fused.down_proj[index]}
            yield name, matrices[EXPERT_ROLES[expert["matrix"]]], None


def replace_linears(model: Any, names: Iterable[str], make: MakeLinear) -> None:
    """Put what `make` gives in place of each named layer that this model holds."""
    modules = dict(model.named_modules())
    separate: dict[str, SeparateExperts] = {}
    for name, weight, bias in find_linears(model, names):
        linear = make(name, weight, bias)
        if name in modules:
            model.set_submodule(name, linear)
        elif expert := EXPERT.fullmatch(name):
            path = _fused_path(expert)
            if path not in separate:
                separate[path] = SeparateExperts(modules[path])
                model.set_submodule(path, separate[path])
            role = EXPERT_ROLES[expert["matrix"]]
            separate[path].matrices[f"{role}{expert['index']}"] = linear
    model.eval()


def _fused_path(expert: re.Match[str]) -> str:
    """The name of the module that holds the matrix which `EXPERT` matched."""
    return f"{expert['layer']}.mlp.experts"
