"""A model's dimensions, and the layouts and formats that they rule out."""

from collections.abc import Mapping
from typing import Any

from enginegate.plan.layers import Layers
from enginegate.plan.model_config import TextConfig
from enginegate.plan.records import Keyword, Record
from enginegate.plan.settings import ONLY_SHIPPED, Count, KvCache, Positive, Quant, Settings


class Shape(Record):
    """A model's dimensions, as its config.json and its tensors give them. Those of its text model, if it has others."""

    family: Keyword
    """`model_type` in config.json."""
    layers: Positive
    heads: Count
    """0 in a model with no attention."""
    kv_heads: Count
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

    quant_method: Keyword | None = None
    """Whose layout a quantized checkpoint has, such as `modelopt`, `compressed-tensors` or `gptq`."""
    recurrent: bool = False
    """Whether some layers keep a state in place of keys and values: Mamba, convolution or linear attention."""
    images: bool = False
    """Whether the model also has parts for images, sound or video, which no check uses."""
    size: Count = 0
    """The number of weights; 0 to estimate it from the other dimensions."""
    rough_size: bool = False
    """Whether `size` was counted from the config alone, which can be far out for an unusual family."""
    stored_bytes: Count = 0
    """What a quantized checkpoint's tensors take, scales included; 0 if unknown."""

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Shape":
        """Read a config.json, with the defaults and names of its class in transformers."""
        text = TextConfig(config)
        layers = Layers(text)
        return cls(
            family=str(config.get("model_type", "unknown")),
            layers=len(layers.kinds),
            heads=layers.heads,
            kv_heads=layers.kv_heads,
            hidden=layers.hidden,
            intermediate=layers.intermediate,
            vocab=layers.vocab,
            experts=layers.experts,
            positions=text.number("max_position_embeddings", "n_positions", "seq_length", "max_seq_len"),
            recurrent=layers.recurrent,
            images=text.images,
            size=layers.weights(),
            rough_size=True,
        )

    @property
    def parameters(self) -> int:
        """The number of weights. With no `size`, an upper estimate, which assumes a gated MLP and an untied head."""
        if self.size:
            return self.size
        attention = 2 * self.hidden * (self.hidden + self.kv_width)
        mlp = 3 * self.hidden * self.intermediate * max(self.experts, 1)
        return self.layers * (attention + mlp) + 2 * self.vocab * self.hidden

    @property
    def kv_width(self) -> int:
        """About how many values a layer's keys have for one token."""
        return self.hidden * self.kv_heads // max(self.heads, 1)

    @property
    def quantized(self) -> bool:
        """Whether the checkpoint comes quantized, and so is used as it is."""
        return self.quant is not None or self.kv_cache is not None

    def adopted(self, settings: Settings) -> Settings:
        """The settings, with the checkpoint's own formats where they name none."""
        if not self.quantized:
            return settings
        return settings.model_copy(
            update={"quant": settings.quant or self.quant, "kv_cache": settings.kv_cache or self.kv_cache}
        )

    def impossible(self, settings: Settings) -> str | None:
        """Why no backend could build this model with these settings."""
        return self.impossible_format(settings) or self.impossible_layout(settings)

    def impossible_format(self, settings: Settings) -> str | None:
        """Why the checkpoint cannot give weights or a KV cache in the formats of these settings."""
        quant = settings.quant
        kv_cache = settings.kv_cache
        if self.quantized and quant not in (None, self.quant):
            has = f"{self.quant} weights" if self.quant else f"an {self.kv_cache} KV cache"
            return f"the checkpoint is already quantized, with {has}, and is never quantized again to {quant}"
        if self.kv_cache and kv_cache not in (None, self.kv_cache):
            return f"the checkpoint's KV cache is {self.kv_cache}, not {kv_cache}"
        if quant in ONLY_SHIPPED and not self.quant:
            return f"enginegate does not quantize to {quant}, so the checkpoint must come in that format"
        if kv_cache == "nvfp4" and not self.kv_cache:
            return "an nvfp4 KV cache needs a checkpoint that comes with one"
        return None

    def impossible_layout(self, settings: Settings) -> str | None:
        """Why the model cannot be split as these settings ask."""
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
