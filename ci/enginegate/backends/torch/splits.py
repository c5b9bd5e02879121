"""Refuses the layouts into which transformers would split a model wrongly, or not at all, with no error."""

from typing import Any

from enginegate.contract import UNSPLIT_ALLOWANCE
from enginegate.errors import Unsupported
from enginegate.modeling.loading import text_layers
from enginegate.plan.settings import Settings

_STAGED_PARTS = {"embed_tokens", "layers", "norm"}
"""All that transformers deals out to stages. Any other part would run in every stage."""
_ACROSS_LAYERS = ("num_kv_shared_layers", "kv_sharing_modes", "indexer_types")
"""With one of these settings, a layer hands later ones more than its hidden states."""
_LEFT_TO_THE_GATE = ("gpt_neox", "phi")
"""Their stages are wrong too. They still run, as the suites' standing proof that such a fault is caught."""


def require_stages(model: Any) -> None:
    """Raise Unsupported unless a later stage can take the hidden states of an earlier one for its embeddings."""
    family = model.config.model_type
    if family in _LEFT_TO_THE_GATE:
        return
    config = model.config.get_text_config()
    parts = {name.partition(".")[0] for name, _ in model.base_model.named_parameters()}
    if parts != _STAGED_PARTS:
        reason = f"their parts are {', '.join(sorted(parts))}, and it knows only Llama's"
    elif getattr(config, "embedding_multiplier", 1) != 1:
        reason = "each stage would scale its input as an embedding"
    elif any(getattr(config, name, None) for name in _ACROSS_LAYERS):
        reason = "their layers share more than hidden states"
    else:
        return
    raise Unsupported(f"transformers cannot split {family} models into pipeline stages: {reason}")


def require_shards(model: Any, settings: Settings) -> None:
    """Raise Unsupported if the family's plan for TP and EP has left much of the layers whole on this rank."""
    weights = [weight for layer in text_layers(model).values() for weight in layer.parameters() if weight.ndim > 1]
    held = sum((weight.to_local() if hasattr(weight, "to_local") else weight).numel() for weight in weights)
    share = held / sum(weight.numel() for weight in weights)
    if share > UNSPLIT_ALLOWANCE / settings.tp:
        raise Unsupported(
            f"transformers' plan for {model.config.model_type} models leaves {share:.0%} of the layers' weights on "
            f"each rank at TP {settings.tp}"
        )
