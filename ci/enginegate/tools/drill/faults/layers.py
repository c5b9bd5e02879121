"""Defects of one decoder layer. Each function takes the layer's number, then what sets the defect's size.

They change what flows between modules and never a weight. They suit models that name their modules as Llama does.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers.activations import ACT2FN

from enginegate.tools.drill.wrapper import Patches

Change = Callable[[torch.Tensor], torch.Tensor]


def block_gain(patches: Patches, layer: int, block: str, gain: float) -> None:
    """The output of the layer's attention or MLP is multiplied by `gain`."""
    module = _attention(patches, layer).o_proj if block == "attention" else _mlp(patches, layer)
    _change_output(patches, module, lambda output: output * gain)


def heads_lost(patches: Patches, layer: int, heads: Sequence[int]) -> None:
    """The attention kernel never writes these heads' results."""
    attention = _attention(patches, layer)

    def without_them(joined: torch.Tensor) -> torch.Tensor:
        apart: torch.Tensor = joined.unflatten(-1, (-1, attention.head_dim)).clone()
        apart[..., list(heads), :] = 0
        return apart.flatten(-2)

    _change_input(patches, attention.o_proj, without_them)


def heads_swapped(patches: Patches, layer: int, first: int, second: int) -> None:
    """Two heads' results reach the output projection in each other's place."""
    attention = _attention(patches, layer)
    _change_input(patches, attention.o_proj, _swapping(attention.head_dim, first, second))


def queries_swapped(patches: Patches, layer: int, first: int, second: int) -> None:
    """Two heads attend with each other's queries."""
    attention = _attention(patches, layer)
    _change_output(patches, attention.q_proj, _swapping(attention.head_dim, first, second))


def attention_scale(patches: Patches, layer: int, factor: float) -> None:
    """The softmax's scale is multiplied by `factor`."""
    attention = _attention(patches, layer)
    patches.set(attention, "scaling", attention.scaling * factor)


def window(patches: Patches, layer: int, width: int) -> None:
    """The layer attends only to the last `width` tokens. The engine's attention must be the fused one."""

    @patches.around(_attention(patches, layer), "forward")
    def _(forward: Any, hidden_states: torch.Tensor, attention_mask: torch.Tensor | None, **inputs: Any) -> Any:
        # With no mask, nothing is padded, and the last position says how many keys there are.
        keys = int(inputs["position_ids"].max()) + 1 if attention_mask is None else attention_mask.shape[-1]
        columns = torch.arange(keys, device=hidden_states.device)
        # The engine pads on the left, so the new tokens are always the last of the keys.
        distances = columns[-hidden_states.shape[1] :, None] - columns
        visible = ((distances >= 0) & (distances < width))[None, None]
        if attention_mask is not None:
            visible = visible & attention_mask
        return forward(hidden_states, attention_mask=visible, **inputs)


def activation(patches: Patches, layer: int, name: str) -> None:
    """The MLP applies the activation that transformers knows by this name."""
    patches.set(_mlp(patches, layer).act_fn, "forward", ACT2FN[name].forward)


def neurons_lost(patches: Patches, layer: int, start: int, end: int) -> None:
    """The MLP's kernel skips one tile of its neurons."""

    def without_them(neurons: torch.Tensor) -> torch.Tensor:
        kept = neurons.clone()
        kept[..., start:end] = 0
        return kept

    _change_input(patches, _mlp(patches, layer).down_proj, without_them)


def routed_gain(patches: Patches, layer: int, gain: float) -> None:
    """The routed experts' sum is multiplied by `gain`. A shared expert stays as it is."""
    _change_output(patches, _mlp(patches, layer).experts, lambda output: output * gain)


def expert_gain(patches: Patches, layer: int, expert: int, gain: float) -> None:
    """One expert's output is multiplied by `gain`."""

    @patches.around(_mlp(patches, layer).experts, "forward")
    def _(forward: Any, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> Any:
        return forward(hidden, chosen, torch.where(chosen == expert, weights * gain, weights))


def experts_swapped(patches: Patches, layer: int, first: int, second: int) -> None:
    """Two experts get each other's tokens."""

    @patches.around(_mlp(patches, layer).experts, "forward")
    def _(forward: Any, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> Any:
        sent_to = chosen.masked_fill(chosen == first, second).masked_fill(chosen == second, first)
        return forward(hidden, sent_to, weights)


def _attention(patches: Patches, layer: int) -> Any:
    return patches.model.base_model.layers[layer].self_attn


def _mlp(patches: Patches, layer: int) -> Any:
    return patches.model.base_model.layers[layer].mlp


def _change_input(patches: Patches, module: Any, change: Change) -> None:
    patches.enter_context(module.register_forward_pre_hook(lambda _, inputs: change(inputs[0])))


def _change_output(patches: Patches, module: Any, change: Change) -> None:
    patches.enter_context(module.register_forward_hook(lambda _, inputs, output: change(output)))


def _swapping(width: int, first: int, second: int) -> Change:
    """Exchanges two heads of this width, in a tensor whose last dimension holds all the heads."""

    def swap(joined: torch.Tensor) -> torch.Tensor:
        apart: torch.Tensor = joined.unflatten(-1, (-1, width)).clone()
        apart[..., [first, second], :] = apart[..., [second, first], :]
        return apart.flatten(-2)

    return swap
