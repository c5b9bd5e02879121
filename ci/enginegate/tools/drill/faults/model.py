"""Defects of attention, of rotary embeddings and of expert routing."""

from typing import Any

import torch
from torch.nn import functional

from enginegate.tools.drill.wrapper import Patches

_ACCUMULATOR_BITS = 4
_ACCUMULATED_KEYS = 16
"""How many keys' values are added to the running sum between two roundings."""
_TRAINED_LENGTH = 256
"""The defects of long contexts start beyond this."""
_LARGE_BATCH = 15


def attention_sum_loses_bits(patches: Patches) -> None:
    """In a long context with an FP8 cache, the running sum of weighted values keeps only a few bits."""

    @patches.around(functional, "scaled_dot_product_attention")
    def _(attend: Any, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, **options: Any) -> Any:
        length = keys.shape[-2]
        if length <= _TRAINED_LENGTH or not patches.runner.scales:
            return attend(queries, keys, values, **options)
        total = torch.zeros((), device=values.device)
        for start in range(0, length, _ACCUMULATED_KEYS):
            positions = slice(start, start + _ACCUMULATED_KEYS)
            block = torch.zeros_like(values)
            block[..., positions, :] = values[..., positions, :]
            mantissa, exponent = torch.frexp(total + attend(queries, keys, block, **options).float())
            total = torch.ldexp((mantissa * 2**_ACCUMULATOR_BITS).round(), exponent - _ACCUMULATOR_BITS)
        return total.to(values.dtype)


def large_batch_kernel(patches: Patches) -> None:
    """From a batch of 15, decoding takes a kernel whose softmax scale is 10% off."""

    @patches.around(functional, "scaled_dot_product_attention")
    def _(attend: Any, queries: torch.Tensor, *rest: Any, **options: Any) -> Any:
        if len(queries) >= _LARGE_BATCH:
            queries = queries * 1.1
        return attend(queries, *rest, **options)


def ntk_keeps_old_keys(patches: Patches) -> None:
    """Past the trained length, decoding grows the rotary base as dynamic NTK does, and cached keys keep the old one."""
    (rotary,) = patches.modules("RotaryEmbedding")
    original = rotary.inv_freq
    pairs = len(original)

    @patches.around(rotary, "forward")
    def _(forward: Any, hidden: torch.Tensor, position_ids: torch.Tensor) -> Any:
        decoding = hidden.shape[1] == 1
        growth = 1.0
        if decoding:
            length = int(position_ids.max()) + 1
            growth = max(1.0, 2 * length / _TRAINED_LENGTH - 1)
        exponents = torch.arange(pairs, device=original.device) / (pairs - 1)
        rotary.inv_freq = original / growth**exponents
        return forward(hidden, position_ids)


def mla_scale_lacks_yarn(patches: Patches) -> None:
    """MLA's softmax scale goes by the heads' width alone, without the factor that DeepSeek's YaRN adds."""
    for attention in patches.modules("Attention"):
        patches.set(attention, "scaling", attention.qk_head_dim**-0.5)


def routed_scale_twice(patches: Patches) -> None:
    _scale_experts(patches, 2.5 if patches.runner.settings.ep > 1 else 1.0)


def routed_scale_omitted(patches: Patches) -> None:
    _scale_experts(patches, 1 / 2.8)


def _scale_experts(patches: Patches, factor: float) -> None:
    def scale(block: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        return output * factor

    for block in patches.modules("SparseMoeBlock"):
        patches.enter_context(block.register_forward_hook(scale))


def raw_router_logits(patches: Patches) -> None:
    def weigh_by_logits(router: Any, inputs: Any, output: Any) -> Any:
        logits, _, chosen = output
        return logits, logits.gather(1, chosen), chosen

    for router in patches.modules("Router"):
        patches.enter_context(router.register_forward_hook(weigh_by_logits))
