"""What transformers' code for a model can do with a cache. It differs by family, and mostly fails in silence."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.distributed as dist
from transformers import DynamicCache

from enginegate.backends.torch.hybrid import HybridCache, can_join, has_known_states

_CACHE_ARGUMENTS = ("past_key_values", "cache_params")
_PLAIN_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer"}
_ATTENTION_TYPES = {"attention", "full_attention", "sliding_attention", "chunked_attention"}
_SCALING_BY_CACHE_LENGTH = ("floor_scale", "log_scaling_n_floor")
"""From this position on, a family scales its queries by the cache's length, in which padding counts."""


@dataclass(frozen=True, kw_only=True)
class Traits:
    """How one model has to be run."""

    cache: Literal["keys and values", "hybrid", "none"]
    """With none, every step runs the whole sequence again. That suits any model, at a price."""
    cache_argument: str = "past_key_values"
    attends: bool = True
    """Some layer looks at earlier positions. In a pure state-space model none does, so nothing is padded."""
    takes_positions: bool = True
    takes_logits_to_keep: bool = True
    pads: bool = True
    """Rows of unequal length can share a pass."""
    pads_below: int | None = None
    """They can only until the longest has this many tokens."""
    resumes: bool = True
    """A pass of several tokens goes on from the cache. Otherwise only a pass of one token does."""

    def can_pad(self, longest: int) -> bool:
        return self.pads and (self.pads_below is None or longest < self.pads_below)

    def without_cache(self) -> "Traits":
        return replace(self, cache="none", pads=False, resumes=True)


def traits_of(model: Any) -> Traits:
    """What can be told without running the model. `resumes` is left for `tries_resuming` to settle."""
    config = model.config.get_text_config()
    arguments = inspect.signature(type(model).forward).parameters
    # RoBERTa and its kin number positions from past their padding token.
    own_positions = any(hasattr(module, "create_position_ids_from_input_ids") for module in model.modules())
    traits = Traits(
        cache="keys and values",
        cache_argument=next((name for name in _CACHE_ARGUMENTS if name in arguments), ""),
        takes_positions="position_ids" in arguments and not own_positions,
        takes_logits_to_keep="logits_to_keep" in arguments,
        pads_below=min(filter(None, (getattr(config, name, 0) for name in _SCALING_BY_CACHE_LENGTH)), default=None),
    )
    layers = _cache_layers(model) if traits.cache_argument else None
    if layers is None:
        return traits.without_cache()
    if {type(layer).__name__ for layer in layers} <= _PLAIN_LAYERS:
        # In earlier releases of transformers, a family with other types of layer brings a cache class of its own.
        other_types = set(getattr(config, "layer_types", None) or ()) - _ATTENTION_TYPES
        if other_types or getattr(model, "_is_stateful", False):
            return traits.without_cache()
        return replace(traits, pads=traits.takes_positions)
    attends = any(hasattr(layer, "get_mask_sizes") for layer in layers)
    pads = can_join(layers) and (traits.takes_positions or not attends)
    return replace(traits, cache="hybrid", attends=attends, pads=pads, resumes=has_known_states(layers))


def _cache_layers(model: Any) -> list[Any] | None:
    """The layers of transformers' usual cache for this model, or None if the model does not keep all its past there."""
    state_in_modules = any(hasattr(module, "_setup_cache") for module in model.modules())
    takes_usual_cache = getattr(model, "_supports_default_dynamic_cache", None)
    if state_in_modules or not takes_usual_cache or not takes_usual_cache():
        return None
    try:
        return list(DynamicCache(config=model.config).layers)
    except (KeyError, AttributeError):  # the model's own code has types of layer, or names for sizes, of its own
        return None


def tries_resuming(cache: HybridCache, step: Callable[[HybridCache], object]) -> bool:
    """Whether a `step` of several tokens starts from the recurrent states in an empty `cache` that it has filled.

    The first Mamba's code starts such a step from zero. A state of NaN shows it at any precision, since it must stay.
    """
    step(cache)
    for state in cache.recurrent_states():
        state.fill_(torch.nan)
    step(cache)
    resumed = all(bool(state.isnan().any()) for state in cache.recurrent_states())
    if not dist.is_initialized():
        return resumed
    # Ranks must make the same passes, and a pipeline stage may have no recurrent layer.
    by_rank = [resumed] * dist.get_world_size()
    dist.all_gather_object(by_rank, resumed)
    return all(by_rank)
