"""The models that the reference worker holds, and the choice between keeping one on the device and streaming it."""

import functools
import gc
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import psutil
import torch

from enginegate.artifacts.model_files import adapts_experts
from enginegate.contract import Adapter, ReferenceDevice, Scorer
from enginegate.errors import GpuFull, says_out_of_memory
from enginegate.modeling.loading import require_device
from enginegate.modeling.reference.model import ReferenceModel
from enginegate.modeling.weights import open_checkpoint
from enginegate.plan.settings import DTYPE_BYTES

T = TypeVar("T")
WEIGHT_SHARE = 0.6
"""Weights stay on the device only if they leave the rest of the free memory to activations and logits."""
_WAITING_SHARE = 0.4
"""The share of the free memory that the sequences of one streamed pass may take, until it has run out."""
_LEAST_WAITING_SHARE = _WAITING_SHARE / 16
_LEAST_WAITING_BYTES = 2**26
_STATES_HELD = 6
"""How many hidden states in float32 a waiting sequence is taken to hold for each token."""
_GRAPH_TO_WAITING = 8
"""One layer's graph is taken to hold this many times as much. Most of it is in the MLP, or in the experts."""


@dataclass(frozen=True)
class _Key:
    """What tells one loaded model from another."""

    scorer: Scorer
    streamed: bool
    fused_experts: bool


class Models:
    """Loads models as scorers need them, and drops those that are in the way."""

    def __init__(self) -> None:
        self._loaded: dict[_Key, ReferenceModel] = {}
        """Least recently used first."""
        self._must_stream = False
        """Set for good once the GPU has run out of memory."""
        self._waiting_share = _WAITING_SHARE

    def __len__(self) -> int:
        return len(self._loaded)

    @property
    def any_streamed(self) -> bool:
        return any(key.streamed for key in self._loaded)

    def get(
        self, device: ReferenceDevice, scorers: Iterable[Scorer], adapters: Iterable[Adapter | None] = ()
    ) -> dict[Scorer, ReferenceModel]:
        """Each scorer's model, with the adapters loaded. If they do not all fit at once, all are streamed."""
        _limit_memory(device)
        used = [adapter for adapter in dict.fromkeys(adapters) if adapter]
        fused = any(adapts_experts(adapter.path) for adapter in used)
        shared = {scorer: _shared(scorer) for scorer in scorers}
        wanted = [_Key(scorer, False, fused) for scorer in dict.fromkeys(shared.values())]
        if not all(key in self._loaded for key in wanted):
            self._drop([key for key in self._loaded if _is_spent(key, wanted)])
            if self._must_stream or not self._make_room(device, wanted):
                wanted = [replace(key, streamed=True) for key in wanted]
                self._drop([key for key in self._loaded if not key.streamed])
        models = {}
        for key in wanted:
            if key not in self._loaded:
                self._loaded[key] = ReferenceModel(key.scorer, device, key.streamed, key.fused_experts)
            self._loaded[key] = self._loaded.pop(key)  # moves it to the end
            models[key.scorer] = self._loaded[key]
            for adapter in used:
                self._loaded[key].load(adapter)
        return {scorer: models[key] for scorer, key in shared.items()}

    def waiting_room(self, device: ReferenceDevice) -> float:
        """The bytes that the sequences of one streamed pass may take."""
        return max(_LEAST_WAITING_BYTES, self._room(device) * self._waiting_share)

    def has_room_for_a_graph(self, device: ReferenceDevice, model: ReferenceModel, tokens: int) -> bool:
        """Whether all that a backward pass over so many tokens needs can be held at once."""
        if model.streamed:
            return False
        return _GRAPH_TO_WAITING * len(model.units.names) * waiting_bytes(model, tokens, 0) < self.waiting_room(device)

    def within_memory(self, device: ReferenceDevice, work: Callable[[], T]) -> T:
        """Do the work. If the GPU runs out of memory, do it again streamed, and then with fewer sequences at once."""
        while self._waiting_share >= _LEAST_WAITING_SHARE:
            try:
                return work()
            except RuntimeError as error:
                if device.device == "cpu" or not says_out_of_memory(str(error)):
                    raise
            if self._must_stream or self.any_streamed:
                self._waiting_share /= 4
            self._must_stream = True
            self.release()
        self._waiting_share = _WAITING_SHARE  # the engine may yet give up the GPU
        raise GpuFull(
            "the reference ran out of GPU memory even with one layer at a time. Free the GPU, raise "
            "--reference-memory, or shorten the probes with a lower tier."
        )

    def release(self) -> None:
        self._loaded.clear()
        _collect()

    def _make_room(self, device: ReferenceDevice, wanted: Sequence[_Key]) -> bool:
        """Drop the least recently used models, if that lets the wanted ones stay on the device. False if not."""
        sizes = [_expected_bytes(key.scorer) for key in wanted if key not in self._loaded]
        others = [key for key in self._loaded if not key.streamed and key not in wanted]
        if not _fit(sizes, self._room(device) + sum(self._loaded[key].size for key in others)):
            return False
        while others and not _fit(sizes, self._room(device)):
            self._drop([others.pop(0)])
        return True

    def _room(self, device: ReferenceDevice) -> int:
        """The bytes that are free on the device, within the cap."""
        if device.device == "cpu":
            free = psutil.virtual_memory().available
            held = sum(model.size for model in self._loaded.values() if not model.streamed)
        else:
            held = torch.cuda.memory_allocated()
            free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - held
        return min(free, device.memory_bytes - held) if device.memory_bytes else free

    def _drop(self, keys: Sequence[_Key]) -> None:
        for key in keys:
            del self._loaded[key]
        if keys:
            _collect()


def waiting_bytes(model: ReferenceModel, tokens: int, cached: int) -> int:
    """What a sequence of so many tokens holds while it waits, if it also keeps a cache of `cached` tokens."""
    width: int = model.model.get_input_embeddings().weight.shape[1]
    values = _STATES_HELD * width * tokens
    if cached:
        config = model.model.config.get_text_config()
        heads = getattr(config, "num_attention_heads", None) or 1
        kv_width = width * (getattr(config, "num_key_value_heads", None) or heads) // heads
        values += 2 * kv_width * len(model.units.names) * cached
    return values * DTYPE_BYTES["float32"]


def weights_folder(scorer: Scorer) -> Path:
    """The checkpoint that a scorer's weights are read from."""
    return scorer.folder if scorer.round_to_nearest or scorer.export is None else scorer.export


def _shared(scorer: Scorer) -> Scorer:
    """Scorers that differ only in these fields share a model, which applies them as it answers."""
    return replace(
        scorer, weights_only=False, default_kv_scales=False, control=False, near_tie=0.0, rounds_queries=False
    )


def _fit(sizes: Iterable[int], room: int) -> bool:
    for size in sizes:
        if size > WEIGHT_SHARE * room:
            return False
        room -= size
    return True


def _expected_bytes(scorer: Scorer) -> int:
    return _values_in(weights_folder(scorer)) * DTYPE_BYTES[scorer.dtype]


@functools.cache
def _values_in(folder: Path) -> int:
    return sum(math.prod(weight.shape) for weight in open_checkpoint(folder).every_weight())


def _is_spent(loaded: _Key, wanted: Sequence[_Key]) -> bool:
    if any(key.scorer == loaded.scorer for key in wanted):
        return False
    return not all(_still_useful(loaded.scorer, key.scorer) for key in wanted)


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


def _limit_memory(device: ReferenceDevice) -> None:
    if require_device(device.device).type == "cuda" and device.memory_bytes:
        _, total = torch.cuda.mem_get_info()
        torch.cuda.set_per_process_memory_fraction(min(1.0, device.memory_bytes / total))


def _collect() -> None:
    gc.collect()
    torch.cuda.empty_cache()
