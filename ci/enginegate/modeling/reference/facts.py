"""What probes need to know of a model, from transformers' own configuration of it and from its tokenizer."""

import functools
from pathlib import Path
from typing import Any

from enginegate.artifacts import bundled
from enginegate.contract import ModelFacts, Tokens
from enginegate.modeling import loading

_DEFAULT_POSITIONS = 2048
"""The context that is assumed of a model whose configuration names none."""
_WINDOWS = ("sliding_window", "sliding_window_size", "attention_window_size", "window_size")
_SPARSE_LIMITS = ("index_topk", "keep_window_size")
"""How many earlier tokens sparse attention keeps. Up to there it is dense."""
_QUERY_SCALING = ("floor_scale", "log_scaling_n_floor")
"""The position from which queries grow."""
_RECURRENT_CHUNKS = ("chunk_size", "mamba_chunk_size", "block_size")
"""How many tokens a recurrent layer takes at once, before it hands on its state."""
_DELTA_RULE_CHUNK = 64
"""The same for linear attention, which has it in its kernels and not in its configuration."""

tokenizer_of = functools.lru_cache(maxsize=2)(loading.load_tokenizer)


def facts(folder: Path) -> ModelFacts:
    """Read from the model's configuration and tokenizer. It loads no weights."""
    config = loading.load_config(folder)
    vocab = config.get_text_config().vocab_size
    tokenizer = tokenizer_of(folder)
    start = _start_tokens(tokenizer)
    window = min(windows(config), default=None)
    rope_limit = loading.rope_limit(config)
    return ModelFacts(
        vocab=vocab,
        spelled=min(vocab, len(tokenizer)),
        max_positions=loading.context_length(config) or _DEFAULT_POSITIONS,
        window=window,
        rope_limit=rope_limit,
        other_edges=tuple(sorted(edges(config) - {window, rope_limit})),
        end_tokens=loading.end_tokens(folder, config),
        added_tokens=tuple(token for token, index in tokenizer.get_added_vocab().items() if index < vocab),
        has_chat_template=bool(tokenizer.chat_template),
        start=start,
        passages=tuple(tuple(tokenizer.encode(f"{text}\n\n", add_special_tokens=False)) for text in bundled.passages()),
        fragments=_fragments(folder) - set(start),
    )


def windows(config: Any) -> set[int]:
    """The size of each sliding window that some layer has."""
    text = config.get_text_config()
    kinds = set(getattr(text, "layer_types", None) or ())
    if kinds == {"full_attention"} or not getattr(text, "use_sliding_window", True):
        return set()
    return _sizes(text, *_WINDOWS)


def edges(config: Any) -> set[int]:
    """Every length past which the model computes in another way."""
    text = config.get_text_config()
    found = windows(config) | set(loading.rope_limits(config))
    found |= _sizes(text, "attention_chunk_size", *_SPARSE_LIMITS, *_QUERY_SCALING, *_RECURRENT_CHUNKS)
    if "linear_attention" in (getattr(text, "layer_types", None) or ()) and not _sizes(text, *_RECURRENT_CHUNKS):
        found.add(_DELTA_RULE_CHUNK)
    # Some sparse attention chooses among blocks of tokens, or among keys that each stand for several tokens.
    for block in _sizes(text, "index_block_size"):
        found |= {block * kept for kept in _sizes(text, "index_topk_blocks")}
    for kind, rate in (getattr(text, "compress_rates", None) or {}).items():
        found.add(rate)
        if "sparse" in kind:
            found |= {rate * kept for kept in _sizes(text, "index_topk")}
    return found


def _sizes(text: Any, *names: str) -> set[int]:
    """The positive whole numbers that these settings have, in any layer."""
    layers = text.per_layer_config if getattr(text, "is_heterogeneous", False) else [text]
    values = (getattr(layer, name, None) for layer in layers for name in names)
    return {value for value in values if type(value) is int and value > 0}


def _start_tokens(tokenizer: Any) -> Tokens:
    """What the tokenizer puts before any text."""
    plain = tokenizer.encode("a", add_special_tokens=False)
    marked = tokenizer.encode("a")
    return tuple(marked[: marked.index(plain[0])])


@functools.cache
def _fragments(folder: Path) -> frozenset[int]:
    tokenizer = tokenizer_of(folder)
    texts = (loading.decode(tokenizer, (token,)) for token in range(len(tokenizer)))
    return frozenset(token for token, text in enumerate(texts) if not text or text.endswith("\ufffd"))
