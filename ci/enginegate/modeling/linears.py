"""Finds a model's linear layers, and what a quantized checkpoint says of each."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from enginegate.launch.blame import OurLimit
from enginegate.modeling.deferred import Deferred, Stored
from enginegate.modeling.export import Grid
from enginegate.modeling.weights.stored import Weight

# transformers 5 fuses all of a layer's experts into two tensors, but checkpoints still name each matrix.
EXPERT = re.compile(r"(?P<layer>.+)\.\w+\.experts\.(?P<index>\d+)\.(?P<matrix>\w+)")
EXPERT_ROLES = {"w1": "gate", "w3": "up", "w2": "down", "gate_proj": "gate", "up_proj": "up", "down_proj": "down"}


def is_router(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Router")


def is_linear(module: nn.Module) -> bool:
    return (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D") and not is_router(module)


def matrix_of(module: Any) -> torch.Tensor:
    """A linear layer's weight as (outputs, inputs)."""
    weight: torch.Tensor = module.weight.detach()
    return weight if isinstance(module, nn.Linear) else weight.T  # GPT-2's Conv1D stores it transposed


def quantized_linears(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Each linear layer of a deferred model whose weights the checkpoint stores quantized, with its name."""
    for name, module in list(model.named_modules()):
        if is_linear(module) and quantized_source(module.weight):
            yield name, module


def quantized_source(tensor: Any) -> Stored | None:
    """The first quantized tensor of the checkpoint that this one is made of."""
    sources = tensor.sources() if isinstance(tensor, Deferred) else []
    return next((source for source in sources if source.weight.grid), None)


@dataclass(frozen=True)
class Preparation:
    """What a quantized layer does to its inputs before it multiplies them."""

    smoothing: torch.Tensor | None = None
    grid: Grid | None = None
    """How they are rounded, if they are."""
    scale: torch.Tensor | None = None
    """The calibrated scale. With none, each block of the grid is scaled by its own largest value."""

    @classmethod
    def of(cls, weight: Deferred, device: torch.device) -> "Preparation":
        """As the checkpoint gives it for the layer with this weight."""
        first, *others = weight.sources()
        preparation = cls._read(first.weight, device)
        for other in others:
            if not preparation._equals(cls._read(other.weight, device)):
                raise OurLimit.because(
                    f"transformers joins {first.name} and {other.name} into one layer, but their inputs' scales differ."
                )
        return preparation

    @classmethod
    def _read(cls, weight: Weight, device: torch.device) -> "Preparation":
        smoothing = weight.smoothing.read().to(device) if weight.smoothing else None
        if weight.inputs is None:
            return cls(smoothing)
        scale = weight.inputs.read_scale()
        return cls(smoothing, weight.inputs.grid, None if scale is None else scale.to(device))

    def _equals(self, other: "Preparation") -> bool:
        return self.grid == other.grid and _same(self.scale, other.scale) and _same(self.smoothing, other.smoothing)

    def smoothed(self, inputs: torch.Tensor) -> torch.Tensor:
        return inputs if self.smoothing is None else inputs * self.smoothing.to(inputs.dtype)


def _same(one: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    if one is None or other is None:
        return one is other
    return torch.equal(one, other)


def require_no_other_rounding(model: nn.Module) -> None:
    """Refuse a model in which something other than a linear layer should round its inputs."""
    for module in model.modules():
        if is_linear(module) or is_router(module) or isinstance(module, nn.Embedding):
            continue
        for parameter in module.parameters(recurse=False):
            source = quantized_source(parameter)
            if source and (source.weight.inputs or source.weight.smoothing):
                raise OurLimit.because(f"it cannot round the inputs of {source.name} within {type(module).__name__}.")
