"""Finds the blocks of a model's decoder layers, and the modules within them at which a knob can act."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from enginegate.modeling.linears import is_linear
from enginegate.modeling.loading import text_layers

_WORDS = {
    "attention": ("Attention", "MLA"),
    "mixer": ("Mixer", "DeltaNet", "ShortConv", "MambaLayer", "RecurrentBlock"),
    "mlp": ("MLP", "Mlp", "Moe", "MoE", "FeedForward", "FFN"),
}
"""What the name of a block's class holds, in each family that transformers has."""
_NOT_BLOCKS = ("Norm", "Residual")
"""Every class bears its family's name, so a Qwen3MoeRMSNorm would pass for experts."""
_NORMS_AFTER = (
    {"attention": "post_attention_layernorm", "mlp": "post_feedforward_layernorm"},
    {"attention": "post_self_attn_layernorm", "mlp": "post_mlp_layernorm"},
)
"""A layer that has both of these norms applies them to its blocks' outputs, which would undo a gain before them."""
_ACTIVATIONS = ("act_fn", "activation_fn", "act", "activation")


@dataclass(frozen=True)
class Block:
    """An attention block, a mixer or an MLP, which adds its output to the residual stream."""

    layer: int
    word: str
    module: nn.Module
    end: nn.Module
    """The module whose output is the block's share of the residual stream."""

    @property
    def experts(self) -> nn.Module | None:
        experts: nn.Module | None = getattr(self.module, "experts", None)
        return experts

    @property
    def has_shared_expert(self) -> bool:
        return any("shared" in name for name, _ in self.module.named_children())

    @property
    def activation(self) -> nn.Module | None:
        """Of an MLP that has no experts."""
        if self.word != "mlp" or self.experts is not None:
            return None
        return next((child for name, child in self.module.named_children() if name in _ACTIVATIONS), None)


def blocks_of(model: Any) -> Iterator[Block]:
    for number, layer in enumerate(text_layers(model).values()):
        for module in layer.children():
            if word := _word_for(module):
                yield Block(number, word, module, _end_of(layer, module, word))


def plain_norms(model: Any) -> Iterator[nn.Module]:
    """The norms of the residual stream: those between a layer's blocks, and the one after the last layer."""
    layers = text_layers(model)
    owners = {model.get_submodule(".".join(name.split(".")[:-2])) for name in layers}
    for parent in (*layers.values(), *owners):
        for module in parent.children():
            if type(module).__name__.endswith(("RMSNorm", "LayerNorm")) and epsilon_of(module):
                yield module


def epsilon_of(norm: nn.Module) -> float:
    return float(getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None) or 0)


def _word_for(module: nn.Module) -> str | None:
    name = type(module).__name__
    if name.endswith(_NOT_BLOCKS):
        return None
    return next((word for word, signs in _WORDS.items() if any(sign in name for sign in signs)), None)


def _end_of(layer: nn.Module, block: nn.Module, word: str) -> nn.Module:
    for norms in _NORMS_AFTER:
        if word in norms and all(hasattr(layer, name) for name in norms.values()):
            return layer.get_submodule(norms[word])
    if "residual" in inspect.signature(block.forward).parameters:  # it adds the stream to its output by itself
        linears = [child for child in block.children() if is_linear(child)]
        return linears[-1] if linears else block
    return block
