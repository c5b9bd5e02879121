"""Defects of attention, of rotary embeddings and of expert routing."""

from typing import Any

import torch
from torch.nn import functional

from enginegate.tools.drill.wrapper import Patches

_ACCUMULATOR_BITS = 4
_ACCUMULATED_KEYS = 16
_TRAINED_LENGTH = 256


def attention_sum_loses_bits(patches: Patches) -> None:
    """In a long context with an FP8 cache, the running sum of weighted values keeps only a few bits."""

    @patches.around(functional, "scaled_dot_product_attention")
    def _(attend: Any, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, **options: Any) -> Any:
        length = keys.shape[-2]
        if length <= _TRAINED_LENGTH or not patches.runner.scales:
            return attend(queries, keys, values, **options)
        total = torch.zeros((), device=values.device)
        for start in range(0, length, _ACCUMULATED_KEYS):
            block = torch.zeros_like(values)
            block[..., start : start + _ACCUMULATED_KEYS, :] = values[..., start : start + _ACCUMULATED_KEYS, :]
            mantissa, exponent = torch.frexp(total + attend(queries, keys, block, **options).float())
            total = torch.ldexp((mantissa * 2**_ACCUMULATOR_BITS).round(), exponent - _ACCUMULATOR_BITS)
        return total.to(values.dtype)


def large_batch_kernel(patches: Patches) -> None:
    """From a batch of 15, decoding takes a kernel whose softmax scale is 10% off."""

    @patches.around(functional, "scaled_dot_product_attention")
    def _(attend: Any, queries: torch.Tensor, *rest: Any, **options: Any) -> Any:
        return attend(queries * 1.1 if len(queries) >= 15 else queries, *rest, **options)


def ntk_keeps_old_keys(patches: Patches) -> None:
    """Past the trained length, decoding grows the rotary base as dynamic NTK does, and cached keys keep the old one."""
    (rotary,) = patches.modules("RotaryEmbedding")
    original, pairs = rotary.inv_freq, len(rotary.inv_freq)

    @patches.around(rotary, "forward")
    def _(forward: Any, hidden: torch.Tensor, position_ids: torch.Tensor) -> Any:
        length = int(position_ids.max()) + 1 if hidden.shape[1] == 1 else 0
        growth = max(1.0, 2 * length / _TRAINED_LENGTH - 1)
        rotary.inv_freq = original / growth ** (torch.arange(pairs, device=original.device) / (pairs - 1))
        return forward(hidden, position_ids)


def routed_scale_twice(patches: Patches) -> None:
    _scale_experts(patches, 2.5 if patches.runner.settings.ep > 1 else 1.0)


def routed_scale_omitted(patches: Patches) -> None:
    _scale_experts(patches, 1 / 2.8)


def _scale_experts(patches: Patches, factor: float) -> None:
    for experts in patches.modules("SparseMoeBlock"):
        patches.enter_context(experts.register_forward_hook(lambda _, __, output: output * factor))


def raw_router_logits(patches: Patches) -> None:
    for router in patches.modules("Router"):
        patches.enter_context(
            router.register_forward_hook(lambda _, __, out: (out[0], out[0].gather(1, out[2]), out[2]))
        )
