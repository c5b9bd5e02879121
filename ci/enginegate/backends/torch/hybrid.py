"""The cache of a model that keeps more than keys and values, such as a recurrent state, and its snapshots for reuse."""

import copy
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache, cache_utils

from enginegate.backends.torch.cache import PREFIX_BLOCKS, KeysAndValues, Scales, StoredKvCache, stacked
from enginegate.contract import BLOCK_TOKENS, Tokens

SNAPSHOTS = 16
"""The most snapshots that are kept for reuse. Each holds a whole state, however short its prompt."""
_WITHOUT_WINDOW = {
    "DynamicLayer": "DynamicLayer",
    "DynamicSlidingWindowLayer": "DynamicLayer",
    "DynamicIndexedLayer": "DynamicIndexedLayer",
    "LinearAttentionLayer": "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer": "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer": "LinearAttentionAndFullAttentionLayer",
    "DummyLayer": "DummyLayer",
}
"""transformers' kinds of cache layer whose rows can be joined, each with the kind that keeps every position."""
_POSITION_DIMS = {"keys": -2, "values": -2, "indexer_keys": 1, "indexer_position_ids": -1}
"""What such a layer holds for each position, and the dimension along which it grows."""
_STATES = ("conv_states", "recurrent_states")
"""What it holds for the sequence as a whole."""


def can_join(layers: Sequence[Any]) -> bool:
    """Whether `HybridCache.joined` knows all that these layers of a cache hold."""
    return all(type(layer).__name__ in _WITHOUT_WINDOW for layer in layers) and has_known_states(layers)


def has_known_states(layers: Sequence[Any]) -> bool:
    """Whether each layer numbers its states. Earlier releases of transformers keep a bare tensor."""
    return all(isinstance(getattr(layer, name, {}), dict) for layer in layers for name in _STATES)


class HybridCache(StoredKvCache):
    """Holds whatever transformers gives each layer of this model to hold. Only keys and values are ever quantized."""

    def __init__(self, config: Any, first_layer: int, scales: Scales, number_format: str) -> None:
        super().__init__(0, scales, number_format=number_format)
        self._first_held = first_layer
        self.layer_class_to_replicate = None
        self.layers = DynamicCache(config=config).layers
        if can_join(self.layers):
            # A mask hides what is outside a window. Rows that had each dropped it would no longer line up.
            self.layers = [_without_window(layer) for layer in self.layers]

    def get_seq_length(self, layer_idx: int = 0) -> int:
        layer = self._attending(layer_idx)
        return self.length if layer is None else int(layer.get_seq_length())

    def get_mask_sizes(self, query: Any, layer_idx: int) -> tuple[int, int]:
        layer = self._attending(layer_idx)
        sizes: tuple[int, int] = (self.length + query, 0) if layer is None else layer.get_mask_sizes(query)
        return sizes

    def _attending(self, start: int) -> Any:
        """The first layer from `start` on that has keys. An earlier pipeline stage's layers stay empty."""
        later = self.layers[max(start, self._first_held) :]
        return next((layer for layer in later if isinstance(layer, cache_utils.CacheLayerMixin)), None)

    def stored(self) -> list[KeysAndValues]:
        return [(layer.keys, layer.values) for layer in self.layers if getattr(layer, "keys", None) is not None]

    def recurrent_states(self) -> list[torch.Tensor]:
        """The live state of each recurrent layer."""
        by_layer = (getattr(layer, "recurrent_states", {}) for layer in self.layers)
        return [state for states in by_layer for state in states.values() if state is not None]

    def copied(self) -> "HybridCache":
        """A cache that starts from here. Layers write their states in place, so the two share nothing."""
        twin = copy.copy(self)
        twin.layers = copy.deepcopy(self.layers)
        return twin

    def joined(self, others: Sequence[Any]) -> "HybridCache":
        batch = copy.copy(self)
        rows = [self, *others]
        batch.layers = [_joined_layer(layers) for layers in zip(*(row.layers for row in rows), strict=True)]
        batch.length = max(row.length for row in rows)
        return batch

    def keep_rows(self, rows: torch.Tensor) -> None:
        self.reorder_cache(rows)


def _without_window(layer: Any) -> Any:
    kind = getattr(cache_utils, _WITHOUT_WINDOW[type(layer).__name__])
    if kind is type(layer):
        return layer
    return kind(layer.number_of_states) if hasattr(layer, "number_of_states") else kind()


def _joined_layer(rows: Sequence[Any]) -> Any:
    batch = copy.copy(rows[0])
    for name, dim in _POSITION_DIMS.items():
        if getattr(batch, name, None) is None:
            continue
        tensors = [getattr(row, name) for row in rows]
        if name == "indexer_position_ids":  # its first dimension is the rotary embedding's axes
            setattr(batch, name, stacked([tensor.transpose(0, 1) for tensor in tensors], dim).transpose(0, 1))
        else:
            setattr(batch, name, stacked(tensors, dim))
    for name in _STATES:
        if states := getattr(batch, name, None):
            held = [number for number, state in states.items() if state is not None]
            joined = {number: torch.cat([getattr(row, name)[number] for row in rows]) for number in held}
            setattr(batch, name, states | joined)
    return batch


class Snapshots:
    """Copies of the cache as it was at the end of a block. A recurrent state cannot be cut into blocks afterwards."""

    def __init__(self) -> None:
        self._caches: OrderedDict[tuple[object, Tokens], HybridCache] = OrderedDict()

    def find(self, variant: object, prompt: Tokens) -> HybridCache | None:
        """A cache that has seen the prompt's longest prefix that is kept."""
        for end in range(last_block_end(prompt), 0, -BLOCK_TOKENS):
            key = (variant, prompt[:end])
            if key in self._caches:
                self._caches.move_to_end(key)
                return self._caches[key].copied()
        return None

    def keep(self, variant: object, prefix: Tokens, cache: HybridCache) -> None:
        """Copy a cache that has seen just this prefix."""
        self._caches[variant, prefix] = cache.copied()
        while len(self._caches) > SNAPSHOTS or self._tokens() > PREFIX_BLOCKS * BLOCK_TOKENS:
            self._caches.popitem(last=False)

    def _tokens(self) -> int:
        return sum(len(prefix) for _, prefix in self._caches)


def last_block_end(prompt: Tokens) -> int:
    """Where the longest reusable prefix ends. The last token always runs, because its logits are needed."""
    return (len(prompt) - 1) // BLOCK_TOKENS * BLOCK_TOKENS
