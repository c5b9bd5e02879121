"""Defects of the KV cache, of prefix reuse and of chunked prefill."""

import itertools
from typing import Any

import torch

from enginegate.backends.torch.cache import PrefixCache, StoredKvCache
from enginegate.contract import BLOCK_TOKENS
from enginegate.tools.drill.wrapper import Patches


def kv_decode_unscaled(patches: Patches) -> None:
    @patches.around(StoredKvCache, "encode")
    def _(encode: Any, cache: StoredKvCache, states: torch.Tensor, scale: torch.Tensor) -> Any:
        return encode(cache, states, torch.ones_like(scale) if states.shape[-2] == 1 else scale)


def kv_scales_ignored(patches: Patches) -> None:
    for name in ("encode", "decode"):
        patches.around(StoredKvCache, name)(
            lambda code, cache, states, scale: code(cache, states, torch.ones_like(scale))
        )


def kv_not_descaled(patches: Patches) -> None:
    patches.around(StoredKvCache, "decode")(
        lambda decode, cache, codes, scale: decode(cache, codes, torch.ones_like(scale))
    )


def kv_scale_stride(patches: Patches) -> None:
    scales = [scale for pair in patches.runner.scales.values() for scale in pair]

    @patches.around(StoredKvCache, "decode")
    def _(decode: Any, cache: StoredKvCache, codes: torch.Tensor, scale: torch.Tensor) -> Any:
        states, first_wrong = decode(cache, codes, scale), 384 // codes.shape[-2] + 1
        neighbour = scales[[other is scale for other in scales].index(True) - 2]
        states[first_wrong:] *= neighbour / scale
        return states


def kv_reused_scaled_twice(patches: Patches) -> None:
    coder = patches.runner.new_cache()

    @patches.around(PrefixCache, "find")
    def _(find: Any, *arguments: Any) -> Any:
        return (
            [
                tuple(
                    coder.encode(coder.decode(codes, scale) * scale, scale)
                    for codes, scale in zip(pair, scales, strict=True)
                )
                for pair, scales in zip(find(*arguments), patches.runner.scales.values(), strict=False)
            ]
            if patches.runner.scales
            else find(*arguments)
        )


def prefix_key_lacks_adapter(patches: Patches) -> None:
    for name in ("find", "keep"):
        patches.around(PrefixCache, name)(lambda method, cache, _, *rest: method(cache, None, *rest))


def foreign_block_restored(patches: Patches) -> None:
    hits = itertools.count(1)

    @patches.around(PrefixCache, "find")
    def _(find: Any, cache: PrefixCache, variant: object, prompt: tuple[int, ...]) -> Any:
        found = find(cache, variant, prompt)
        foreign = [block for (_, tokens), block in cache._blocks.items() if tokens != prompt[: len(tokens)]]
        if found and foreign and next(hits) % 2 == 0:
            for pair, other in zip(found, foreign[-1], strict=True):
                for states, wrong in zip(pair, other, strict=True):
                    states[:, :, -BLOCK_TOKENS:] = wrong
        return found


def prefix_never_reused(patches: Patches) -> None:
    patches.set(PrefixCache, "find", lambda *_: [])


def empty_chunks_weighted(patches: Patches) -> None:
    """Once a batch holds a reused prefix, the positions where a shorter row has no keys count as well."""
    reused: list[bool] = []

    @patches.around(patches.runner, "prefill")
    def _(prefill: Any, row: Any) -> Any:
        started = prefill(row)
        reused.append(started[0].reused_tokens > 0)
        return started

    @patches.around(patches.runner, "forward")
    def _(forward: Any, adapters: Any, **inputs: Any) -> Any:
        if "attention_mask" in inputs and any(reused[-len(adapters) :]):
            inputs["attention_mask"] = torch.ones_like(inputs["attention_mask"])
        return forward(adapters, **inputs)


def chunk_positions_restart(patches: Patches) -> None:
    @patches.around(patches.runner, "forward")
    def _(forward: Any, adapters: Any, **inputs: Any) -> Any:
        if "attention_mask" not in inputs:
            inputs["position_ids"] = inputs["position_ids"] % patches.runner.settings.prefill_chunk
        return forward(adapters, **inputs)


def chunk_sees_only_previous(patches: Patches) -> None:
    @patches.around(patches.runner, "forward")
    def _(forward: Any, adapters: Any, **inputs: Any) -> Any:
        if "attention_mask" not in inputs:
            start, tokens = inputs["past_key_values"].get_seq_length(), inputs["input_ids"]
            positions = torch.arange(start + tokens.shape[1], device=tokens.device)[None]
            inputs["attention_mask"] = (positions >= start - patches.runner.settings.prefill_chunk).long()
        return forward(adapters, **inputs)


def beam_cache_not_reordered(patches: Patches) -> None:
    patches.set(StoredKvCache, "reorder_cache", lambda *_: None)
