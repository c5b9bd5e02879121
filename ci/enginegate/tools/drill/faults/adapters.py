"""Defects of LoRA serving."""

from collections.abc import Callable
from typing import Any

import torch

from enginegate.tools.drill.wrapper import Patches

_LARGEST_SOUND_BATCH = 4
"""`first_slot_for_all` shows only above this."""


def _after_loading(patches: Patches, change: Callable[[str, Any, str], None]) -> None:
    """Call `change(module name, LoRA layer, slot)` on each layer of each adapter that is loaded."""

    @patches.around(patches.runner.adapters, "_load")
    def _(load: Any, adapter: Any) -> Any:
        slot = load(adapter)
        for name, module in patches.model.named_modules():
            if slot in getattr(module, "lora_B", ()):
                change(name, module, slot)
        return slot


def rslora_flag_ignored(patches: Patches) -> None:
    def scale_by_rank(name: str, layer: Any, slot: str) -> None:
        layer.scaling[slot] = layer.lora_alpha[slot] / layer.r[slot]

    _after_loading(patches, scale_by_rank)


def adapter_mlp_dropped(patches: Patches) -> None:
    def silence_mlp(name: str, layer: Any, slot: str) -> None:
        if ".mlp." in name:
            layer.scaling[slot] = 0

    _after_loading(patches, silence_mlp)


def fused_adapter_cut_whole(patches: Patches) -> None:
    """Each of two ranks reads its contiguous half of the stacked B matrix as its own Q, K and V."""
    config = patches.model.config
    head_width = config.hidden_size // config.num_attention_heads
    query_rows = config.num_attention_heads * head_width // 2
    key_rows = config.num_key_value_heads * head_width // 2
    sizes = [query_rows, key_rows, key_rows]

    def miscut(_: str, layer: Any, slot: str) -> None:
        weight = layer.lora_B[slot].weight
        ranks = [half.split(sizes) for half in weight.data.chunk(2)]
        weight.data = torch.cat([part for parts in zip(*ranks, strict=True) for part in parts])

    _after_loading(patches, miscut)


def first_slot_for_all(patches: Patches) -> None:
    @patches.around(patches.runner.adapters, "applied")
    def _(applied: Any, rows: list[Any]) -> Any:
        if len(rows) > _LARGEST_SOUND_BATCH:
            first = next(filter(None, rows), None)
            rows = [first if adapter else None for adapter in rows]
        return applied(rows)


def adapter_map_memoized(patches: Patches) -> None:
    """A batch gets the adapters of the first batch of its size, as a CUDA graph keyed by size alone would replay it."""
    captured: dict[int, list[Any]] = {}

    @patches.around(patches.runner.adapters, "applied")
    def _(applied: Any, rows: list[Any]) -> Any:
        if len(rows) > 1:
            rows = captured.setdefault(len(rows), rows)
        return applied(rows)


def evicted_slot_keeps_weights(patches: Patches) -> None:
    """Once the slots are full, a new adapter takes a slot but its weights are never copied in."""
    slots = patches.runner.adapters

    @patches.around(slots, "hold")
    def _(hold: Any, adapters: list[Any]) -> None:
        for adapter in filter(None, adapters):
            if adapter not in slots.held and len(slots.held) == patches.runner.settings.adapter_slots:
                _evicted, slot = slots.held.popitem(last=False)
                slots.held[adapter] = slot
        hold(adapters)
