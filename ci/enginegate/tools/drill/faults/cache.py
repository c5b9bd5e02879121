"""Defects of the KV cache, of prefix reuse and of chunked prefill."""

import copy
import itertools
from typing import Any

import torch

from enginegate.backends.torch.cache import PrefixCache, StoredKvCache
from enginegate.contract import BLOCK_TOKENS
from enginegate.tools.drill.wrapper import Patches

_SOUND_CACHE_TOKENS = 384
"""`kv_scale_stride` shows only in the rows of a batch that start beyond this many cached tokens."""


def kv_decode_unscaled(patches: Patches) -> None:
    @patches.around(StoredKvCache, "encode")
    def _(encode: Any, cache: StoredKvCache, states: torch.Tensor, scale: torch.Tensor) -> Any:
        decoding = states.shape[-2] == 1
        return encode(cache, states, torch.ones_like(scale) if decoding else scale)


def kv_scales_ignored(patches: Patches) -> None:
    _drop_scale(patches, "encode")
    _drop_scale(patches, "decode")


def kv_not_descaled(patches: Patches) -> None:
    _drop_scale(patches, "decode")


def _drop_scale(patches: Patches, method_name: str) -> None:
    @patches.around(StoredKvCache, method_name)
    def _(method: Any, cache: StoredKvCache, states: torch.Tensor, scale: torch.Tensor) -> Any:
        return method(cache, states, torch.ones_like(scale))


def kv_scale_stride(patches: Patches) -> None:
    """The later rows of a busy cache are read with the scale of the layer before."""
    scales = [scale for pair in patches.runner.scales.values() for scale in pair]

    @patches.around(StoredKvCache, "decode")
    def _(decode: Any, cache: StoredKvCache, codes: torch.Tensor, scale: torch.Tensor) -> Any:
        states = decode(cache, codes, scale)
        first_wrong_row = _SOUND_CACHE_TOKENS // codes.shape[-2] + 1
        place = [other is scale for other in scales].index(True)
        neighbour = scales[place - 2]  # each layer has two
        states[first_wrong_row:] *= neighbour / scale
        return states


def kv_reused_scaled_twice(patches: Patches) -> None:
    coder = patches.runner.new_cache()

    def scaled_again(codes: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return coder.encode(coder.decode(codes, scale) * scale, scale)

    @patches.around(PrefixCache, "find")
    def _(find: Any, *arguments: Any) -> Any:
        found = find(*arguments)
        if not patches.runner.scales:
            return found
        layers = zip(found, patches.runner.scales.values(), strict=False)
        return [
            (scaled_again(keys, key_scale), scaled_again(values, value_scale))
            for (keys, values), (key_scale, value_scale) in layers
        ]


def prefix_key_lacks_adapter(patches: Patches) -> None:
    def without_variant(method: Any, cache: PrefixCache, variant: object, *rest: Any) -> Any:
        return method(cache, None, *rest)

    for name in ("find", "keep"):
        patches.around(PrefixCache, name)(without_variant)


def foreign_block_restored(patches: Patches) -> None:
    """On every second hit, the last block that is restored is another prompt's."""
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
            start = inputs["past_key_values"].get_seq_length()
            tokens = inputs["input_ids"]
            positions = torch.arange(start + tokens.shape[1], device=tokens.device)[None]
            inputs["attention_mask"] = (positions >= start - patches.runner.settings.prefill_chunk).long()
        return forward(adapters, **inputs)


def stale_recurrent_state(patches: Patches) -> None:
    """A request's slot is not cleared, so its recurrent layers start from where the last prompt left them."""
    left: dict[int, Any] = {}

    @patches.around(patches.runner, "prefill")
    def _(prefill: Any, row: Any) -> Any:
        completion, cache = prefill(row)
        for index, layer in enumerate(cache.layers):
            if hasattr(layer, "recurrent_states"):
                left[index] = copy.deepcopy(layer)
        return completion, cache

    @patches.around(patches.runner, "new_cache")
    def _(new_cache: Any, *arguments: Any) -> Any:
        cache = new_cache(*arguments)
        for index, layer in left.items():
            cache.layers[index] = copy.deepcopy(layer)
            for state in cache.layers[index].conv_states.values():
                state.zero_()
        return cache


def beam_cache_not_reordered(patches: Patches) -> None:
    patches.set(StoredKvCache, "reorder_cache", lambda *_: None)
