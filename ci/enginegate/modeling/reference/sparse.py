"""Near ties in sparse attention, whose indexer chooses earlier tokens as a router chooses experts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from transformers import Cache

MOST_PUSH = 1e-4
"""Enough for float32. In half precision many choices are near ties, and the ordinary control flips its share."""


def is_indexer(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Indexer")


def flipped_choices(
    indexer: Any, inputs: Any, named: Any, chosen: Any, jitter: Callable[[torch.Tensor], torch.Tensor]
) -> Any:
    """The tokens that an indexer has `chosen` for each query, or others where a slight push would change them.

    The indexer must have been given a whole sequence. Its first argument is the hidden states, and `jitter` pushes
    them in one random direction. The opposite direction is tried too.
    """
    if not inputs or not isinstance(chosen, torch.Tensor) or chosen.is_floating_point():
        return chosen
    # A cache would take each further pass for more tokens.
    (hidden, *others), named = tree_map_only(Cache, lambda _: None, (inputs, named))
    jittered = jitter(hidden)
    in_order = chosen.sort(dim=-1).values
    for pushed in (jittered, 2 * hidden - jittered):
        other = indexer.forward(pushed, *others, **named)
        changed = (other.sort(dim=-1).values != in_order).any(dim=-1, keepdim=True)
        chosen = torch.where(changed, other, chosen)
    return chosen
