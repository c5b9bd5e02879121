"""The functions that the controller calls in the reference worker."""

import functools
import gc
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from enginegate import data
from enginegate.contract import Answer, LayerAudit, ModelFacts, Prompt, Query, RangeAudit, Scorer, Tokens
from enginegate.modeling import loading
from enginegate.modeling.export import Export
from enginegate.reference import audit
from enginegate.reference.model import ReferenceModel

_models: dict[Scorer, ReferenceModel] = {}
_tokenizer = functools.lru_cache(maxsize=2)(loading.load_tokenizer)


def facts(folder: Path) -> ModelFacts:
    config, tokenizer = loading.load_config(folder), _tokenizer(folder)
    plain, marked = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    windowed = getattr(config, "use_sliding_window", True)
    return ModelFacts(
        vocab=config.vocab_size,
        max_positions=getattr(config, "max_position_embeddings", 2048),
        window=getattr(config, "sliding_window", None) if windowed else None,
        rope_limit=loading.rope_limit(config),
        end_tokens=loading.end_tokens(folder, config),
        added_tokens=tuple(token for token, index in tokenizer.get_added_vocab().items() if index < config.vocab_size),
        has_chat_template=bool(tokenizer.chat_template),
        start=tuple(marked[: marked.index(plain[0])]),
        passages=tuple(tuple(tokenizer.encode(f"{text}\n\n", add_special_tokens=False)) for text in data.passages()),
    )


def encode(folder: Path, prompts: Sequence[Prompt]) -> list[Tokens]:
    return [loading.encode(_tokenizer(folder), prompt) for prompt in prompts]


def decode(folder: Path, sequences: Sequence[Tokens]) -> list[str]:
    return [loading.decode(_tokenizer(folder), tokens) for tokens in sequences]


def score(scorer: Scorer, device: str, queries: Sequence[Query]) -> list[Answer]:
    model = _model(scorer, device)
    return [model.answer(scorer, query) for query in queries]


def audit_export(
    scorer: Scorer, device: str, source: Path, sequences: Sequence[Tokens]
) -> tuple[list[LayerAudit], list[RangeAudit]]:
    assert scorer.export is not None
    weights = audit.audit_weights(loading.load_model(source, scorer.dtype), Export(scorer.export), torch.device(device))
    return weights, audit.audit_ranges(_model(scorer, device), sequences)


def _model(scorer: Scorer, device: str) -> ReferenceModel:
    key = replace(scorer, weights_only=False, control=False, near_tie=0.0)
    if key not in _models:
        # Keep what the next checks of this case, and the next cases of this model, will use again.
        for other in list(_models):
            stale_export = key.export and other.export not in (None, key.export)
            stale_control = other.dtype not in ("float32", key.dtype) and key.dtype != "float32"
            if other.folder != key.folder or stale_export or stale_control:
                del _models[other]
        gc.collect()
        torch.cuda.empty_cache()
        _models[key] = ReferenceModel(key, loading.require_device(device))
    return _models[key]
