"""A model's dimensions, and the layouts that they rule out."""

from collections.abc import Mapping
from typing import Any

from enginegate.errors import InputError
from enginegate.plan.records import Keyword, Record
from enginegate.plan.settings import Count, KvCache, Positive, Quant, Settings


class Shape(Record):
    """A model's dimensions, as its config.json gives them."""

    family: Keyword
    """`model_type` in config.json."""
    layers: Positive
    heads: Positive
    kv_heads: Positive
    hidden: Positive
    intermediate: Positive
    vocab: Positive
    experts: Count = 0
    positions: Count = 0
    """The longest context; 0 if unknown."""
    quant: Quant | None = None
    """The class of the checkpoint's weights, if they are already quantized."""
    kv_cache: KvCache | None = None
    """The format of the KV cache, if the checkpoint names one."""

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Shape":
        """Read a config.json, in which each family has its own names for the dimensions."""

        def first(*names: str, default: int | None = None) -> int:
            value = next((config[name] for name in names if config.get(name)), default)
            if not isinstance(value, int) or value < 0:
                raise InputError(f"config.json has no whole number '{names[0]}'. Is this a causal language model?")
            return value

        if "text_config" in config and not config.get("hidden_size"):
            raise InputError(
                f"enginegate cannot check {config.get('model_type', 'these')} models, whose sizes lie under "
                "`text_config` in config.json. That is its own limit, and no fault of the model."
            )
        heads = first("num_attention_heads", "n_head")
        hidden = first("hidden_size", "n_embd")
        return cls(
            family=config.get("model_type", "unknown"),
            layers=first("num_hidden_layers", "n_layer", "num_layers"),
            heads=heads,
            kv_heads=first("num_key_value_heads", "multi_query_group_num", default=heads),
            hidden=hidden,
            intermediate=first("intermediate_size", "n_inner", "ffn_hidden_size", default=4 * hidden),
            vocab=first("vocab_size", "padded_vocab_size"),
            experts=first("num_local_experts", "num_experts", default=0),
            positions=first("max_position_embeddings", "n_positions", "seq_length", default=0),
        )

    @property
    def parameters(self) -> int:
        """An upper estimate of the number of weights. It assumes a gated MLP and an untied head."""
        attention = 2 * self.hidden * self.hidden * (self.heads + self.kv_heads) // self.heads
        mlp = 3 * self.hidden * self.intermediate * max(self.experts, 1)
        return self.layers * (attention + mlp) + 2 * self.vocab * self.hidden

    def impossible(self, settings: Settings) -> str | None:
        """Why no backend could build this model with these settings."""
        tp = settings.tp
        ep = settings.ep
        if self.heads % tp:
            return f"TP {tp} does not divide {self.heads} attention heads"
        if self.kv_heads % tp and tp % self.kv_heads:
            return f"TP {tp} does not divide {self.kv_heads} KV heads"
        if settings.pp > self.layers:
            return f"PP {settings.pp} is more than the {self.layers} layers"
        if ep > 1 and not self.experts:
            return f"EP {ep} needs a mixture-of-experts model"
        if self.experts % ep or tp % ep:
            return f"EP {ep} must divide both the {self.experts} experts and TP {tp}"
        if settings.embedding in ("vocab", "hidden") and tp == 1:
            return "a split embedding needs TP above 1"
        return None
