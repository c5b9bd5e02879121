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
    TextComparison,
    Tokens,
)
from enginegate.errors import GpuFull, says_out_of_memory
from enginegate.modeling import loading
from enginegate.modeling.conversion.folders import compare_folders
from enginegate.modeling.export import Export
from enginegate.modeling.reference import audit
from enginegate.modeling.reference.model import ReferenceModel, expected_bytes, fits

T = TypeVar("T")
_ANSWERS_KEPT = 2000
_DEFAULT_POSITIONS = 2048
"""The context that is assumed of a model whose configuration names none."""

_answers: dict[Hashable, Any] = {}
"""What has been computed, oldest first."""
_models: dict[Scorer, ReferenceModel] = {}
"""What is loaded, least recently used first."""
_offloading = False
"""Set for good once the GPU has run out of memory."""
_tokenizer = functools.lru_cache(maxsize=2)(loading.load_tokenizer)


def facts(folder: Path) -> ModelFacts:
    """Read from the model's configuration and tokenizer. It loads no weights."""
    config = loading.load_config(folder)
    tokenizer = _tokenizer(folder)
    windowed = getattr(config, "use_sliding_window", True)
    start = _start_tokens(tokenizer)
    return ModelFacts(
        vocab=config.vocab_size,
        spelled=min(config.vocab_size, len(tokenizer)),
        max_positions=getattr(config, "max_position_embeddings", _DEFAULT_POSITIONS),
        window=getattr(config, "sliding_window", None) if windowed else None,
        rope_limit=loading.rope_limit(config),
        end_tokens=loading.end_tokens(folder, config),
        added_tokens=tuple(token for token, index in tokenizer.get_added_vocab().items() if index < config.vocab_size),
        has_chat_template=bool(tokenizer.chat_template),
        start=start,
        passages=tuple(tuple(tokenizer.encode(f"{text}\n\n", add_special_tokens=False)) for text in bundled.passages()),
        fragments=_fragments(folder) - set(start),
    )


def _start_tokens(tokenizer: Any) -> Tokens:
    """What the tokenizer puts before any text."""
    plain = tokenizer.encode("a", add_special_tokens=False)
    marked = tokenizer.encode("a")
    return tuple(marked[: marked.index(plain[0])])


@functools.cache
def _fragments(folder: Path) -> frozenset[int]:
    tokenizer = _tokenizer(folder)
    texts = (loading.decode(tokenizer, (token,)) for token in range(len(tokenizer)))
    return frozenset(token for token, text in enumerate(texts) if not text or text.endswith("\ufffd"))


def encode(folder: Path, prompts: Sequence[Prompt]) -> list[Tokens]:
    return [loading.encode(_tokenizer(folder), prompt) for prompt in prompts]


def decode(folder: Path, sequences: Sequence[Tokens]) -> list[str]:
    return [loading.decode(_tokenizer(folder), tokens) for tokens in sequences]


def compare_text(copy: Path, reference: Path) -> TextComparison:
    """Whether a copy reads and ends text as its reference does. It loads no weights."""
    return compare_folders(copy, reference)


def score(reference_device: ReferenceDevice, scorer: Scorer, queries: Sequence[Query]) -> list[Answer]:
    """Answer each query with the model that the scorer describes."""

    def answer(query: Query) -> Answer:
        key = (scorer, query.tokens, query.ids.shape, query.ids.tobytes(), query.adapter, query.likeliest)
        return _remembered(key, reference_device, scorer, lambda model: model.answer(scorer, query))

    return [answer(query) for query in queries]


def generate(
    reference_device: ReferenceDevice, scorer: Scorer, requests: Sequence[Request], ends: Tokens
) -> list[Generated]:
    """The model's own greedy output for each request, up to one of the tokens `ends`."""
    tokenizer = _tokenizer(scorer.folder)

    def greedy(request: Request) -> Generated:
        prompt = loading.encode(tokenizer, request.prompt)
        arguments = (prompt, request.max_tokens, ends, request.adapter)
        key = (scorer, arguments)
        likeliest = _remembered(key, reference_device, scorer, lambda model: tuple(model.greedy(*arguments)))
        tokens = tuple(step[0] for step in likeliest)
        spelled = tokens[:-1] if tokens[-1] in ends else tokens
        return Generated(tokens, loading.decode(tokenizer, spelled), likeliest)

    return [greedy(request) for request in requests]


def audit_export(
    reference_device: ReferenceDevice, scorer: Scorer, source: Path, sequences: Sequence[Tokens]
) -> tuple[list[LayerAudit], list[RangeAudit]]:
    """Set the export's tensors against the model in `source`, and its scales against the values in `sequences`."""
    assert scorer.export is not None
    dtype = scorer.dtype
    if dtype == "float32":
        # The audit widens each matrix as it comes to it, so the whole model need not be.
        dtype = stored_dtype(source) or "float32"
    original = loading.load_model(source, dtype)
    export = Export(scorer.export)

    def work(simulation: ReferenceModel) -> tuple[list[LayerAudit], list[RangeAudit]]:
        device = torch.device("cpu") if simulation.offloaded else simulation.device
        layers = audit.audit_weights(original, export, device)
        layers += audit.audit_unquantized(original, simulation, export, device)
        return layers, audit.audit_ranges(simulation, sequences)

    return _with_model(reference_device, scorer, work)


def stray_keys(reference_device: ReferenceDevice, scorer: Scorer, adapter: Adapter) -> list[str]:
    """The LoRA matrices that only the adapter's file has, or only its configuration."""
    return _with_model(reference_device, scorer, lambda model: model.stray_keys(adapter))


def release() -> None:
    """Drop every model, and give its memory back."""
    _models.clear()
    _collect()


def memory() -> tuple[bool, int]:
    """Whether a model is offloaded, and the most GPU memory that this worker has held."""
    return any(model.offloaded for model in _models.values()), torch.cuda.max_memory_reserved()


def _remembered(
    key: Hashable, reference_device: ReferenceDevice, scorer: Scorer, work: Callable[[ReferenceModel], T]
) -> T:
    """Do the work only if its answer is not known yet.

    Cases of one model often generate the same tokens. An answer depends on its question alone.
    """
    if key not in _answers:
        _answers[key] = _with_model(reference_device, scorer, work)
        if len(_answers) > _ANSWERS_KEPT:
            oldest = next(iter(_answers))
            del _answers[oldest]
    answer: T = _answers[key]
    return answer


def _with_model(reference_device: ReferenceDevice, scorer: Scorer, work: Callable[[ReferenceModel], T]) -> T:
    """Do the work with the scorer's model. If the GPU runs out of memory, try once more with the weights offloaded."""
    global _offloading
    for _ in range(2):
        try:
            return work(_model(reference_device, scorer))
        except RuntimeError as error:
            if reference_device.device == "cpu" or not says_out_of_memory(str(error)):
                raise
        _models.clear()
        _offloading = True
    raise GpuFull(
        "the reference ran out of GPU memory even with its weights offloaded. Free the GPU, raise "
        "--reference-memory, or shorten the probes with a lower tier."
    )


def _model(reference_device: ReferenceDevice, scorer: Scorer) -> ReferenceModel:
    # Scorers that differ only in these fields share a model, which applies them as it answers.
    key = replace(
        scorer, weights_only=False, default_kv_scales=False, control=False, near_tie=0.0, rounds_queries=False
    )
    if key not in _models:
        for loaded in list(_models):
            if not _still_useful(loaded, key):
                del _models[loaded]
        _collect()
        _limit_memory(reference_device)
        _make_room(reference_device, expected_bytes(key))
        _models[key] = ReferenceModel(key, reference_device, _offloading)
    _models[key] = _models.pop(key)  # moves it to the end
    return _models[key]


def _still_useful(loaded: Scorer, wanted: Scorer) -> bool:
    """Whether the next checks of this case, or the next cases of this model, will use a loaded model again."""
    if loaded.folder != wanted.folder:
        return False
    both_quantized = any(_recipe(loaded)) and any(_recipe(wanted))
    if both_quantized and _recipe(loaded) != _recipe(wanted):
        return False
    both_narrow = loaded.dtype != "float32" and wanted.dtype != "float32"
    return not both_narrow or loaded.dtype == wanted.dtype


def _recipe(scorer: Scorer) -> tuple[object, ...]:
    return scorer.export, scorer.quant, scorer.kv_cache


def _limit_memory(reference_device: ReferenceDevice) -> None:
    if reference_device.memory_bytes and loading.require_device(reference_device.device).type == "cuda":
        _, total = torch.cuda.mem_get_info()
        torch.cuda.set_per_process_memory_fraction(min(1.0, reference_device.memory_bytes / total))


def _make_room(reference_device: ReferenceDevice, size: int) -> None:
    """Drop the least recently used models, if that lets `size` bytes of weights stay on the device.

    Loading a model again for each check costs far less than streaming its weights for each sequence.
    """
    loading.require_device(reference_device.device)
    resident = [scorer for scorer, model in _models.items() if not model.offloaded]
    resident_bytes = sum(_models[scorer].size for scorer in resident)
    if not fits(size, reference_device, once_freed=resident_bytes):
        return
    while resident and not fits(size, reference_device):
        del _models[resident.pop(0)]
        _collect()


def _collect() -> None:
    gc.collect()
    torch.cuda.empty_cache()
