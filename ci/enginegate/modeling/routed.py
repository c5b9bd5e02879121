"""Gives each expert linear layers of its own, so that it can be read, and can round its inputs, apart from the others.

transformers fuses a layer's experts into two tensors, and declares their layout for kernels that replace its own loop.
`SeparateExperts` is such a kernel. The routing and the activation stay transformers' own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from enginegate.modeling.deferred import Deferred, halves, one_of_stack


class Routing:
    """Tokens on their way through a layer's experts, and the sum of what those have given so far."""

    def __init__(self, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> None:
        self._hidden = hidden
        self._weights = weights.flatten()
        self._per_token = chosen.shape[1]
        experts, order = chosen.flatten().sort(stable=True)
        used, counts = experts.unique_consecutive(return_counts=True)
        self.choices: dict[int, torch.Tensor] = dict(zip(used.tolist(), order.split(counts.tolist()), strict=True))
        """For each expert that has tokens, their places in the flattened `chosen`."""
        self._total = torch.zeros_like(hidden, dtype=torch.float32)

    def add(self, index: int, expert: nn.Module) -> None:
        choices = self.choices[index]
        tokens = choices // self._per_token
        weighted = expert(self._hidden[tokens]) * self._weights[choices, None]
        self._total.index_add_(0, tokens, weighted.float())

    def result(self) -> torch.Tensor:
        return self._total.to(self._hidden.dtype)


class Expert(nn.Module):
    """One expert's MLP. Its layers' names match no adapter's targets."""

    def __init__(self, inner: list[nn.Linear], activate: Callable[[torch.Tensor], torch.Tensor], outer: nn.Linear):
        super().__init__()
        self.inner = nn.ModuleList(inner)
        """The gate and the up matrix, or one matrix where they are interleaved or there is no gate."""
        self._activate = activate
        self.outer = outer

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        projected = torch.cat([linear(hidden) for linear in self.inner], dim=-1)
        output: torch.Tensor = self.outer(self._activate(projected))
        return output


class SeparateExperts(nn.Module):
    """Stands in for fused experts that are given each token's choices and their weights."""

    def __init__(self, experts: list[Expert]) -> None:
        super().__init__()
        self.num_experts = len(experts)
        self.each = nn.ModuleList(experts)
        self.serve: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor] | None = None
        """Takes the place of `compute`, where the tokens of many sequences are to go through together."""

    def forward(self, *inputs: torch.Tensor, **named: torch.Tensor) -> torch.Tensor:
        hidden, chosen, weights = (*inputs, *named.values())  # each family has its own names for them
        return (self.serve or self.compute)(hidden, chosen, weights)

    def compute(self, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        routing = Routing(hidden, chosen, weights)
        for index in routing.choices:
            routing.add(index, self.each[index])
        return routing.result()


class RepeatedExperts(SeparateExperts):
    """Stands in for Llama 4's, each of which is given every token, multiplied by 0 if it was not chosen."""

    def forward(self, *inputs: torch.Tensor, **named: torch.Tensor) -> torch.Tensor:
        (hidden,) = inputs
        (rows,) = hidden.any(dim=-1).nonzero(as_tuple=True)
        chosen = rows[:, None] // (len(hidden) // self.num_experts)
        output = torch.zeros_like(hidden)
        output[rows] = super().forward(hidden[rows], chosen, torch.ones_like(chosen, dtype=hidden.dtype))
        return output


def separate_experts(model: nn.Module) -> None:
    """Replace, in place, the deferred experts of every layer whose layout is known. Others stay as they are."""
    for path, module in list(model.named_modules()):
        if not isinstance(getattr(module, "down_proj", None), Deferred):
            continue
        fused: Any = module
        indices = range(len(fused.down_proj))
        if type(fused).__name__ == "Llama4TextExperts":
            model.set_submodule(path, RepeatedExperts([_llama4_expert(fused, index) for index in indices]))
        elif hasattr(fused, "has_gate") and not getattr(fused, "has_post_expert_norm", False):
            model.set_submodule(path, SeparateExperts([_declared_expert(fused, index) for index in indices]))
    model.eval()


def _declared_expert(fused: Any, index: int) -> Expert:
    def piece(name: str) -> torch.Tensor:
        return one_of_stack(getattr(fused, name), index)

    inner_name = "gate_up_proj" if fused.has_gate else "up_proj"
    matrices = [piece(inner_name)]
    if fused.has_gate and not fused.has_bias:
        matrices = halves(matrices[0], 1 if fused.is_transposed else 0)
    inner_bias = piece(f"{inner_name}_bias") if fused.has_bias else None
    outer_bias = piece("down_proj_bias") if fused.has_bias else None

    def activate(projected: torch.Tensor) -> Any:
        return fused._apply_gate(projected) if fused.has_gate else fused.act_fn(projected)

    inner = [_linear(matrix, inner_bias, fused.is_transposed) for matrix in matrices]
    return Expert(inner, activate, _linear(piece("down_proj"), outer_bias, fused.is_transposed))


def _llama4_expert(fused: Any, index: int) -> Expert:
    def activate(projected: torch.Tensor) -> Any:
        gate, up = projected.chunk(2, dim=-1)
        return up * fused.act_fn(gate)

    inner = [_linear(matrix, None, True) for matrix in halves(one_of_stack(fused.gate_up_proj, index), 1)]
    return Expert(inner, activate, _linear(one_of_stack(fused.down_proj, index), None, True))


def _linear(weight: torch.Tensor, bias: torch.Tensor | None, transposed: bool) -> nn.Linear:
    if transposed:
        weight = weight.t()
    # nn.Linear's own constructor would make and fill a weight, for each of tens of thousands of matrices.
    linear = nn.Linear.__new__(nn.Linear)
    nn.Module.__init__(linear)
    linear.out_features, linear.in_features = weight.shape
    linear.weight = nn.Parameter(weight, requires_grad=False)
    linear.register_parameter("bias", None if bias is None else nn.Parameter(bias, requires_grad=False))
    return linear
