"""Lists the keys in which two models' configurations differ, as transformers reads them."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from enginegate.artifacts.formats import shipped_formats
from enginegate.modeling.conversion.differences import shortened
from enginegate.modeling.loading import context_length, load_config

TIED = "tie_word_embeddings"
_ROPE = "rope_parameters"
_BOOKKEEPING = frozenset(
    {
        *("transformers_version", "dtype", "torch_dtype", "architectures", "auto_map", "use_cache"),
        *("quantization_config", "compression_config"),
    }
)
"""These say how a model was saved, and not what it computes."""
_FREQUENCY_KEYS = frozenset(
    {
        *("rope_type", "factor", "original_max_position_embeddings", "attention_factor", "beta_fast", "beta_slow"),
        *("truncate", "low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
    }
)
"""A scaled rotary embedding reads these only to work out its frequencies and its gain."""
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
"""transformers has these in its code, and not in a configuration."""
_FLOAT32_ERROR = 1e-6
"""A GGUF file holds its numbers in float32."""
_NOT_IN_GGUF = ("model_type", "initializer_range", "original_max_position_embeddings", f"{_ROPE}.mrope_interleaved")
_VALUE_SHOWN = 60

Keys = dict[str, Any]
"""By their dotted paths. A key that is not set is left out."""


def differing_keys(copy: Path, reference: Path) -> dict[str, str]:
    """A sentence for each key that differs. Those that both models set come first."""
    own_config = load_config(copy)
    their_config = load_config(reference)
    if own_config.model_type != their_config.model_type:  # such as a language model saved without its vision tower
        own_config = own_config.get_text_config()
        their_config = their_config.get_text_config()
    own = dict(_keys_of(own_config))
    theirs = dict(_keys_of(their_config))
    keys = [key for key in theirs | own if not _same(own.get(key), theirs.get(key))]
    if _scale_rope_alike(own_config.get_text_config(), their_config.get_text_config()):
        keys = [key for key in keys if not (_ROPE in key and key.rpartition(".")[2] in _FREQUENCY_KEYS)]
    if shipped_formats(copy)[0] == "gguf":
        keys = [key for key in keys if _is_stated_by_gguf(key, own, theirs)]
    keys.sort(key=lambda key: key not in own or key not in theirs)
    return {key: _sentence(key, own.get(key), theirs.get(key)) for key in keys}


def _keys_of(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    values = config.to_dict()
    _gather_rope(values)
    if values.get("head_dim") is None and values.get("hidden_size") and type(values.get("num_attention_heads")) is int:
        values["head_dim"] = values["hidden_size"] // max(1, values["num_attention_heads"])
    for name, value in values.items():
        if name in _BOOKKEEPING or name.startswith("_"):
            continue
        inner = vars(config).get(name)
        if isinstance(inner, transformers.PretrainedConfig):
            yield from _keys_of(inner, f"{prefix}{name}.")
        else:
            yield from _flattened(prefix + name, value)


def _flattened(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _flattened(f"{path}.{name}", inner)
    elif value is not None:
        yield path, value


def _gather_rope(values: dict[str, Any]) -> None:
    """Spell the rotary embedding's settings in one way. transformers 4 has them in several keys."""
    older = values.pop("rope_scaling", None)
    rope = values.pop(_ROPE, None) or older or {}
    shared = {name: values.pop(name, None) for name in ("rope_theta", "partial_rotary_factor")}
    if any(isinstance(one, Mapping) for one in rope.values()):
        values[_ROPE] = {layer_type: _one_rope(one or {}, shared) for layer_type, one in rope.items()}
    elif rope or any(shared.values()):
        values[_ROPE] = _one_rope(rope, shared)


def _one_rope(rope: Mapping[str, Any], shared: Mapping[str, Any]) -> dict[str, Any]:
    settings = {**shared, **rope}
    older_type = settings.pop("type", "default")
    settings.setdefault("rope_type", older_type)
    if settings["partial_rotary_factor"] is None:
        settings["partial_rotary_factor"] = 1.0
    if settings["rope_type"] == "yarn":
        return _YARN_DEFAULTS | settings
    return settings


def _scale_rope_alike(own: Any, theirs: Any) -> bool:
    """Whether two scaled rotary embeddings turn alike, both in short sequences and in the longest."""
    lengths = (1, context_length(theirs))
    try:
        pairs = [(_frequencies(own, length), _frequencies(theirs, length)) for length in lengths]
    except (KeyError, TypeError, AttributeError):  # one is not scaled, or has settings for each type of layer
        return False
    return all(one.shape == other.shape and torch.allclose(one, other, rtol=1e-5, atol=0) for one, other in pairs)


def _frequencies(config: Any, length: int | None) -> torch.Tensor:
    """With the gain as the last value."""
    rope = getattr(config, _ROPE, None) or config.rope_scaling
    frequencies, gain = ROPE_INIT_FUNCTIONS[rope.get("rope_type") or rope["type"]](config, device=None, seq_len=length)
    return torch.cat((frequencies.float(), torch.tensor([float(gain)])))


def _is_stated_by_gguf(key: str, own: Keys, theirs: Keys) -> bool:
    """A GGUF file's configuration is our reading of it, with defaults where the file has no such key."""
    if key in _NOT_IN_GGUF or key.endswith(("_token_id", "dropout")):
        return False
    return (key in own and key in theirs) or key.startswith((_ROPE, "sliding_window"))


def _same(own: Any, theirs: Any) -> bool:
    if isinstance(own, list | tuple) and isinstance(theirs, list | tuple):
        return len(own) == len(theirs) and all(map(_same, own, theirs))
    if isinstance(own, float) and isinstance(theirs, int | float):
        return math.isclose(own, theirs, rel_tol=_FLOAT32_ERROR)
    return bool(own == theirs)


def _sentence(key: str, own: Any, theirs: Any) -> str:
    more = ""
    if isinstance(own, list) and isinstance(theirs, list) and len(own) == len(theirs):
        first, *others = (index for index in range(len(own)) if not _same(own[index], theirs[index]))
        key = f"{key}[{first}]"
        own = own[first]
        theirs = theirs[first]
        if others:
            more = f" ({len(others) + 1:,} of its items differ)"
    return f"config key {key} is {_value(own)}, and the reference's is {_value(theirs)}{more}"


def _value(value: Any) -> str:
    if value is None:
        return "not set"
    if isinstance(value, float):
        return f"{value:.7g}"
    return shortened(json.dumps(value, ensure_ascii=False, default=str), _VALUE_SHOWN)
