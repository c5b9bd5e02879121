"""Defects of LoRA serving."""

from collections.abc import Callable
from typing import Any

import torch

from enginegate.tools.drill.wrapper import Patches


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
    _after_loading(patches, lambda _, layer, slot: layer.scaling.update({slot: layer.lora_alpha[slot] / layer.r[slot]}))


def adapter_mlp_dropped(patches: Patches) -> None:
    _after_loading(patches, lambda name, layer, slot: layer.scaling.update({slot: 0} if ".mlp." in name else {}))


def fused_adapter_cut_whole(patches: Patches) -> None:
    """Each of two ranks reads its contiguous half of the stacked B matrix as its own Q, K and V."""
    config = patches.model.config
    head = config.hidden_size // config.num_attention_heads
    sizes = [heads * head // 2 for heads in (config.num_attention_heads, *[config.num_key_value_heads] * 2)]

    def miscut(_: str, layer: Any, slot: str) -> None:
        weight = layer.lora_B[slot].weight
        ranks = [half.split(sizes) for half in weight.data.chunk(2)]
        weight.data = torch.cat([part for parts in zip(*ranks, strict=True) for part in parts])

    _after_loading(patches, miscut)


def first_slot_for_all(patches: Patches) -> None:
    @patches.around(patches.runner.adapters, "applied")
    def _(applied: Any, rows: list[Any]) -> Any:
        first = next(filter(None, rows), None)
        return applied([row and first for row in rows] if len(rows) > 4 else rows)


def adapter_map_memoized(patches: Patches) -> None:
    """As a CUDA graph keyed by batch size alone would replay it."""
    captured: dict[int, list[Any]] = {}
    patches.around(patches.runner.adapters, "applied")(
        lambda applied, rows: applied(captured.setdefault(len(rows), rows) if len(rows) > 1 else rows)
    )


def evicted_slot_keeps_weights(patches: Patches) -> None:
    """Once the slots are full, a new adapter takes a slot but its weights are never copied in."""
    slots = patches.runner.adapters

    @patches.around(slots, "hold")
    def _(hold: Any, adapters: list[Any]) -> None:
        for adapter in filter(None, adapters):
            if adapter not in slots.held and len(slots.held) == patches.runner.settings.adapter_slots:
                slots.held[adapter] = slots.held.popitem(last=False)[1]
        hold(adapters)
