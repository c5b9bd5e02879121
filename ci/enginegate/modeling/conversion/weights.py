"""Lists the config keys and tensors in which a copy differs from its reference. Nothing here decides a verdict."""

import math
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from enginegate.artifacts.model_files import layer_of
from enginegate.modeling.conversion.changes import Change, change_of
from enginegate.modeling.conversion.configs import TIED, differing_keys
from enginegate.modeling.conversion.pairing import Pair, Side, pair_up
from enginegate.modeling.deferred import Deferred, Stored
from enginegate.plan.clipping import clipped

_KEYS_SHOWN = 10
_TENSORS_SHOWN = 20
_ROWS_SAMPLED = 4
_LONGEST_CAUSE = 300


def compare_checkpoints(copy: Path, reference: Path, seconds: float) -> list[str]:
    """A sentence for each difference, the most telling first, and then for whatever was not compared.

    No further tensor is read after `seconds`. Nothing is raised, since that would end the worker and lose its answers.
    """
    deadline = time.monotonic() + seconds
    keys: dict[str, str] = {}
    tensors = []
    problems = []
    try:
        keys = differing_keys(copy, reference)
    except Exception as error:
        problems.append(_why_not("config keys", error))
    try:
        own = Side(copy)
        theirs = Side(reference)
        tensors = _differing_tensors(own, theirs, deadline)
        tying = [key for key in keys if key.endswith(TIED)]
        if tying and _head_is_embedding(own) and _head_is_embedding(theirs):
            keys = {key: sentence for key, sentence in keys.items() if key not in tying}
    except Exception as error:
        problems.append(_why_not("tensors", error))
    return [*_first(list(keys.values()), _KEYS_SHOWN, "config key"), *tensors, *problems]


def _differing_tensors(copy: Side, reference: Side, deadline: float) -> list[str]:
    for side in (copy, reference):
        if not side.stored:
            return [f"the tensors were not compared, since {side.folder} holds no weights"]
    pairing = pair_up(copy, reference)
    changes = {name: Change("is missing", math.inf) for name in pairing.missing}
    alike = []
    for pair in pairing.pairs:
        if pair.own.shape == pair.theirs.shape:
            alike.append(pair)
        else:
            words = f"has the shape {list(pair.own.shape)}, and the reference's has {list(pair.theirs.shape)}"
            changes[pair.name] = Change(words, math.inf)
    plain = _not_quantized(alike, rescaled=copy.checkpoint.rescales != "nothing")
    read = 0
    for pair in _in_reading_order(plain, deadline):
        if time.monotonic() >= deadline:
            break
        read += 1
        if change := change_of(pair.own.value(), pair.theirs.value()):
            changes[pair.name] = change
    changes |= {name: Change("is not in the reference", 0.0) for name in pairing.extra}

    # Changes that are about as large stay in the order of their layers.
    names = sorted(changes, key=lambda name: (-float(f"{changes[name].size:.2g}"), layer_of(name) or 0, name))
    sentences = _first([f"{name} {changes[name].words}" for name in names], _TENSORS_SHOWN, "tensor")
    if left_out := len(alike) - len(plain):
        sentences.append(f"quantization changes {left_out:,} of the tensors, so those are left to the scales gate")
    if read < len(plain):
        sentences.append(f"time ran out, so {len(plain) - read:,} of {len(plain):,} tensors were not compared in full")
    return sentences


def _not_quantized(pairs: Sequence[Pair], rescaled: bool) -> list[Pair]:
    """A quantizer such as AWQ also changes the other tensors of a layer, by moving factors between them."""
    plain = [pair for pair in pairs if not pair.is_quantized]
    if not rescaled:
        return plain
    layers = {layer_of(pair.name) for pair in pairs if pair.is_quantized} - {None}
    return [pair for pair in plain if layer_of(pair.name) not in layers]


def _in_reading_order(pairs: Sequence[Pair], deadline: float) -> list[Pair]:
    """A large model cannot be read in time. So those that differ in a few sampled rows go first, and then the small."""
    halfway = (time.monotonic() + deadline) / 2
    suspects = {pair for pair in pairs if time.monotonic() < halfway and _samples_differ(pair)}
    return sorted(pairs, key=lambda pair: (pair.own.ndim > 1, pair not in suspects, pair.own.numel()))


def _samples_differ(pair: Pair) -> bool:
    own = _sampled_rows(pair.own)
    theirs = _sampled_rows(pair.theirs)
    if own is None or theirs is None or own.shape != theirs.shape:
        return False
    return change_of(own, theirs) is not None


def _sampled_rows(tensor: Deferred) -> torch.Tensor | None:
    """A few rows from all over a matrix, if it lies in a file as it is."""
    if tensor.ndim < 2 or not tensor.numel() or not isinstance(tensor.origin, Stored):
        return None
    part = tensor.origin.weight.parts.get("values")
    if part is None:
        return None
    indices = torch.linspace(0, part.shape[0] - 1, _ROWS_SAMPLED).long().tolist()
    return torch.stack([part.row(index).read() for index in indices])


def _head_is_embedding(side: Side) -> bool:
    """If so, it makes no difference whether the two are tied."""
    if not side.stored or side.model is None:
        return False
    head = side.model.get_output_embeddings().weight
    embedding = side.model.get_input_embeddings().weight
    if head is embedding:
        return True
    if head.shape != embedding.shape:
        return False
    return change_of(head.unconverted().value(), embedding.unconverted().value()) is None


def _first(sentences: list[str], most: int, thing: str) -> list[str]:
    more = len(sentences) - most
    if more <= 1:
        return sentences
    return [*sentences[:most], f"and {more:,} more {thing}s differ"]


def _why_not(things: str, error: Exception) -> str:
    cause = " ".join(str(error).split()) or type(error).__name__
    return f"the {things} could not be compared: {clipped(cause, _LONGEST_CAUSE)}"
