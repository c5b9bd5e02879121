"""The functions that the controller calls in the reference worker."""

import functools
import gc
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from enginegate.artifacts import bundled
from enginegate.artifacts.model_files import stored_dtype
from enginegate.contract import (
    Adapter,
    Answer,
    Generated,
    LayerAudit,
    ModelFacts,
    Prompt,
    Query,
    RangeAudit,
    ReferenceDevice,
    Request,
    Scorer,
    Tokens,
)
from enginegate.errors import GpuFull, says_out_of_memory
from enginegate.modeling import loading
from enginegate.modeling.export import Export
from enginegate.modeling.reference import audit
from enginegate.modeling.reference import model as offload
from enginegate.modeling.reference.model import ReferenceModel, expected_bytes

T = TypeVar("T")
_ANSWERS_KEPT = 2000
_answers: dict[Hashable, Any] = {}
_models: dict[Scorer, ReferenceModel] = {}
_offloading = False
"""Set for good once the GPU has run out of memory."""
_tokenizer = functools.lru_cache(maxsize=2)(loading.load_tokenizer)


def facts(folder: Path) -> ModelFacts:
    config, tokenizer = loading.load_config(folder), _tokenizer(folder)
    plain, marked = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    windowed = getattr(config, "use_sliding_window", True)
    start = tuple(marked[: marked.index(plain[0])])
    return ModelFacts(
        vocab=config.vocab_size,
        spelled=min(config.vocab_size, len(tokenizer)),
        max_positions=getattr(config, "max_position_embeddings", 2048),
        window=getattr(config, "sliding_window", None) if windowed else None,
        rope_limit=loading.rope_limit(config),
        end_tokens=loading.end_tokens(folder, config),
        added_tokens=tuple(token for token, index in tokenizer.get_added_vocab().items() if index < config.vocab_size),
        has_chat_template=bool(tokenizer.chat_template),
        start=start,
        passages=tuple(tuple(tokenizer.encode(f"{text}\n\n", add_special_tokens=False)) for text in bundled.passages()),
        fragments=_fragments(folder) - set(start),
    )


@functools.cache
def _fragments(folder: Path) -> frozenset[int]:
    tokenizer = _tokenizer(folder)
    texts = (loading.decode(tokenizer, (token,)) for token in range(len(tokenizer)))
    return frozenset(token for token, text in enumerate(texts) if not text or text.endswith("\ufffd"))


def encode(folder: Path, prompts: Sequence[Prompt]) -> list[Tokens]:
    return [loading.encode(_tokenizer(folder), prompt) for prompt in prompts]


def decode(folder: Path, sequences: Sequence[Tokens]) -> list[str]:
    return [loading.decode(_tokenizer(folder), tokens) for tokens in sequences]


def score(venue: ReferenceDevice, scorer: Scorer, queries: Sequence[Query]) -> list[Answer]:
    def answer(query: Query) -> Answer:
        key = (scorer, query.tokens, query.ids.shape, query.ids.tobytes(), query.adapter, query.likeliest)
        return _remembered(key, venue, scorer, lambda model: model.answer(scorer, query))

    return [answer(query) for query in queries]


def generate(venue: ReferenceDevice, scorer: Scorer, requests: Sequence[Request], ends: Tokens) -> list[Generated]:
    tokenizer = _tokenizer(scorer.folder)

    def greedy(request: Request) -> Generated:
        how = (loading.encode(tokenizer, request.prompt), request.max_tokens, ends, request.adapter)
        likeliest = _remembered((scorer, how), venue, scorer, lambda model: tuple(model.greedy(*how)))
        tokens = tuple(step[0] for step in likeliest)
        return Generated(tokens, loading.decode(tokenizer, tokens[:-1] if tokens[-1] in ends else tokens), likeliest)

    return [greedy(request) for request in requests]


def audit_export(
    venue: ReferenceDevice, scorer: Scorer, source: Path, sequences: Sequence[Tokens]
) -> tuple[list[LayerAudit], list[RangeAudit]]:
    assert scorer.export is not None
    # The audit widens each matrix as it comes to it, so the whole model need not be.
    dtype = (stored_dtype(source) or "float32") if scorer.dtype == "float32" else scorer.dtype
    original, export = loading.load_model(source, dtype), Export(scorer.export)

    def work(simulation: ReferenceModel) -> tuple[list[LayerAudit], list[RangeAudit]]:
        device = torch.device("cpu") if simulation.offloaded else simulation.device
        layers = audit.audit_weights(original, export, device)
        layers += audit.audit_unquantized(original, simulation, export, device)
        return layers, audit.audit_ranges(simulation, sequences)

    return _with_model(venue, scorer, work)


def stray_keys(venue: ReferenceDevice, scorer: Scorer, adapter: Adapter) -> list[str]:
    return _with_model(venue, scorer, lambda model: model.stray_keys(adapter))


def release() -> None:
    _models.clear()
    _collect()


def memory() -> tuple[bool, int]:
    """Whether a model is offloaded, and the most GPU memory that this worker has held."""
    return any(model.offloaded for model in _models.values()), torch.cuda.max_memory_reserved()


def _remembered(key: Hashable, venue: ReferenceDevice, scorer: Scorer, work: Callable[[ReferenceModel], T]) -> T:
    """Cases of one model often generate the same tokens. An answer depends on its question alone."""
    if key not in _answers:
        _answers[key] = _with_model(venue, scorer, work)
        if len(_answers) > _ANSWERS_KEPT:
            del _answers[next(iter(_answers))]
    answer: T = _answers[key]
    return answer


def _with_model(venue: ReferenceDevice, scorer: Scorer, work: Callable[[ReferenceModel], T]) -> T:
    global _offloading
    for _ in range(2):
        try:
            return work(_model(venue, scorer))
        except RuntimeError as error:
            if venue.device == "cpu" or not says_out_of_memory(str(error)):
                raise
        _models.clear()
        _offloading = True
    raise GpuFull(
        "the reference ran out of GPU memory even with its weights offloaded. Free the GPU, raise "
        "--reference-memory, or shorten the probes with a lower tier."
    )


def _recipe(scorer: Scorer) -> tuple[object, ...]:
    return scorer.export, scorer.quant, scorer.kv_cache


def _model(venue: ReferenceDevice, scorer: Scorer) -> ReferenceModel:
    key = replace(
        scorer, weights_only=False, default_kv_scales=False, control=False, near_tie=0.0, rounds_queries=False
    )
    if key not in _models:
        # Keep what the next checks of this case, and the next cases of this model, will use again.
        for other in list(_models):
            stale_export = any(_recipe(key)) and any(_recipe(other)) and _recipe(other) != _recipe(key)
            stale_control = other.dtype not in ("float32", key.dtype) and key.dtype != "float32"
            if other.folder != key.folder or stale_export or stale_control:
                del _models[other]
        _collect()
        if venue.memory_bytes and loading.require_device(venue.device).type == "cuda":
            torch.cuda.set_per_process_memory_fraction(min(1.0, venue.memory_bytes / torch.cuda.mem_get_info()[1]))
        _make_room(venue, expected_bytes(key))
        _models[key] = ReferenceModel(key, venue, _offloading)
    _models[key] = _models.pop(key)  # the least recently used come first
    return _models[key]


def _make_room(venue: ReferenceDevice, size: int) -> None:
    """Loading a model again for each check costs far less than streaming its weights for each sequence."""
    loading.require_device(venue.device)
    resident = [scorer for scorer, model in _models.items() if not model.offloaded]
    if offload.fits(size, venue, once_freed=sum(_models[scorer].size for scorer in resident)):
        while resident and not offload.fits(size, venue):
            del _models[resident.pop(0)]
            _collect()


def _collect() -> None:
    gc.collect()
    torch.cuda.empty_cache()
