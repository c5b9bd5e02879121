"""Hooks that give any of transformers' models its knobs, for as long as a context lasts."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn import functional
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from enginegate.directions import NEURON_SLICES, Knob
from enginegate.modeling.direction import attention
from enginegate.modeling.direction.blocks import Block, blocks_of, epsilon_of, plain_norms
from enginegate.modeling.direction.dials import Dials

_ACTIVATIONS: dict[Any, Callable[[torch.Tensor], torch.Tensor]] = {
    "gelu": functional.gelu,
    "relu": functional.relu,
    "silu": functional.silu,
}


class Knobs:
    """The hooks on one model. They follow `dials`, which belong to whichever batch is running."""

    dials: Dials

    def __init__(self, model: Any) -> None:
        self._model = model
        self._blocks = list(blocks_of(model))
        self._attention_layers = {block.module: block.layer for block in self._blocks if block.word == "attention"}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for hook in self._hooks():
                stack.enter_context(hook)
            yield

    def _hooks(self) -> Iterator[Any]:
        partial = functools.partial
        for block in self._blocks:
            yield block.end.register_forward_hook(partial(self._scale_output, Knob("gain", block.layer, block.word)))
            if block.word == "attention":
                yield block.module.register_forward_pre_hook(partial(self._rotate, block.layer), with_kwargs=True)
            if block.experts is not None:
                yield block.experts.register_forward_pre_hook(partial(self._weigh_experts, block), with_kwargs=True)
            if block.activation is not None:
                yield block.activation.register_forward_hook(partial(self._activate, block.layer))
        for norm in plain_norms(self._model):
            yield norm.register_forward_hook(self._change_epsilon)
        for name, module in self._model.named_modules():
            if name.split(".")[-2:-1] == ["lora_B"]:
                yield module.register_forward_hook(partial(self._scale_output, Knob("adapter scale", None, "adapter")))
        yield _replaced_sdpa(partial(self._attend, ALL_ATTENTION_FUNCTIONS["sdpa"]))
        for source in {sys.modules[type(module).__module__] for module in self._attention_layers}:
            if eager := getattr(source, "eager_attention_forward", None):
                yield mock.patch.object(source, "eager_attention_forward", partial(self._attend, eager))

    def _by_position(self, values: Any) -> torch.Tensor | None:
        """The values as [row, position, width], if they are one vector for each token of the batch."""
        dials = self.dials
        if not isinstance(values, torch.Tensor) or values.shape[:-1].numel() != dials.rows * dials.length:
            return None
        return values.reshape(dials.rows, dials.length, -1)

    def _scale_output(self, knob: Knob, module: nn.Module, inputs: Any, output: Any) -> Any:
        first = output[0] if isinstance(output, tuple) else output
        values = self._by_position(first)
        amount = None if values is None else self.dials.amount(knob)
        if values is None or amount is None:
            return output
        scaled = (values * (1 + amount)).to(first.dtype).view(first.shape)
        return (scaled, *output[1:]) if isinstance(output, tuple) else scaled

    def _rotate(self, layer: int, module: nn.Module, inputs: Any, named: dict[str, Any]) -> Any:
        if "position_embeddings" not in named:
            return None
        table = attention.rotated(self.dials, layer, named["position_embeddings"])
        return inputs, named | {"position_embeddings": table}

    def _attend(self, original: Callable[..., Any], module: nn.Module, *inputs: Any, **named: Any) -> Any:
        if module not in self._attention_layers:
            return original(module, *inputs, **named)
        return attention.attend(self.dials, self._attention_layers[module], original, module, *inputs, **named)

    def _weigh_experts(self, block: Block, experts: Any, inputs: Any, named: dict[str, Any]) -> Any:
        """Experts are given the tokens, each token's experts and their weights. Other kinds get no knobs here."""
        given = (*inputs, *named.values())
        if len(given) != 3 or self._by_position(given[2]) is None or given[1].shape != given[2].shape:
            return None
        hidden = given[0]
        chosen, weights = self.dials.route(block.layer, *given[1:])
        # With no shared expert, one layer's routed scale is its gain.
        amount = self.dials.amount(Knob("routed scale", block.layer, "mlp"), per_layer=block.has_shared_expert)
        if amount is not None:
            weights = weights * (1 + amount.flatten(0, 1)).to(weights.dtype)
        gains = self.dials.gains(Knob("expert", block.layer, "mlp"), getattr(experts, "num_experts", 0))
        if gains is not None:
            weights = weights * (1 + gains.flatten(0, 1).gather(1, chosen)).to(weights.dtype)
        if swap := self.dials.parts(Knob("expert swap", block.layer, "mlp"), [(0, 1)]):  # no slope, so only in trials
            one, other = torch.tensor(swap.parts[0], device=chosen.device)
            swapped = torch.where(chosen == one, other, torch.where(chosen == other, one, chosen))
            chosen = torch.where(swap.amounts.flatten(0, 1) > 0, swapped, chosen)
        return (hidden, chosen, weights), {}

    def _activate(self, layer: int, module: nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        values = self._by_position(output)
        if values is None or inputs[0].shape != output.shape:
            return output
        if turned := self.dials.parts(Knob("activation", layer, "mlp"), list(_ACTIVATIONS)):
            before = inputs[0].detach().reshape(values.shape)
            plain = values.detach()
            for name, amount in zip(turned.parts, turned.amounts.unbind(-1), strict=True):
                values = values + amount[..., None] * (_ACTIVATIONS[name](before) - plain)
        gains = self.dials.gains(Knob("neurons", layer, "mlp"), NEURON_SLICES)
        if gains is not None:
            width = values.shape[-1]
            slices = torch.arange(width, device=values.device) * NEURON_SLICES // width
            values = values * (1 + gains[..., slices])
        return values.to(output.dtype).view(output.shape)

    def _change_epsilon(self, norm: Any, inputs: Any, output: Any) -> Any:
        if len(inputs) != 1 or self._by_position(inputs[0]) is None or self._by_position(output) is None:
            return output
        amount = self.dials.amount(Knob("epsilon", None, "norm"))
        if amount is None:
            return output
        values = inputs[0].detach().float().reshape(*amount.shape[:2], -1)
        if "RMS" not in type(norm).__name__:
            values = values - values.mean(dim=-1, keepdim=True)
        square = values.square().mean(dim=-1, keepdim=True)
        epsilon = epsilon_of(norm)
        factor = ((square + epsilon) / (square + epsilon * (1 + amount))).sqrt()
        bias = getattr(norm, "bias", None)
        bias = 0 if bias is None else bias
        changed = (output.reshape(values.shape) - bias) * factor + bias
        return changed.to(output.dtype).view(output.shape)


@contextlib.contextmanager
def _replaced_sdpa(function: Callable[..., Any]) -> Iterator[None]:
    """The registry lets an instance override an entry. Deleting the override brings the original back."""
    ALL_ATTENTION_FUNCTIONS["sdpa"] = function
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS["sdpa"]
