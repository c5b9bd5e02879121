"""Finds, for each tensor of a copy, the reference's tensor that plays the same part."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from enginegate.errors import GateError
from enginegate.modeling.deferred import Deferred, Stored, deferred_model, one_of_stack
from enginegate.modeling.weights import open_checkpoint
from enginegate.modeling.weights.reading import NOT_THE_DECODER

_WRAPPERS = re.compile(r"^((model|language_model)\.)+")
"""A language model's names gain these inside a model that also reads images."""
_NO_WEIGHT = re.compile(r"\.(inv_freq|masked_bias|causal_mask)$|\.(attn|attention)\.bias$|multi_modal_projector")
"""Constants that older releases of transformers saved, and the link to a vision tower."""


class Side:
    """One checkpoint, of which no values have been read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.checkpoint = open_checkpoint(folder)
        self.stored: dict[str, Stored] = {}
        """Each expert of a stack is a tensor of its own."""
        for name, entry in self.checkpoint.weights.items():
            if isinstance(entry, tuple):
                self.stored |= {f"{name}[{index}]": Stored(f"{name}[{index}]", one) for index, one in enumerate(entry)}
            else:
                self.stored[name] = Stored(name, entry)

    def tensor(self, name: str) -> Deferred:
        stored = self.stored[name]
        return Deferred(stored, torch.empty(stored.weight.shape, dtype=stored.weight.dtype, device="meta"), "cpu")

    @functools.cached_property
    def model(self) -> Any:
        """As transformers renames, joins and ties the tensors. None if they do not make a whole model."""
        try:
            return deferred_model(self.folder, self.checkpoint, "float32", "eager")
        except GateError:
            return None

    @functools.cached_property
    def loaded(self) -> dict[str, Deferred]:
        """The model's tensors, by their names in it."""
        if self.model is None:
            return {}
        tensors: dict[str, torch.Tensor] = {}
        for name, tensor in self.model.state_dict().items():
            if "experts" in name and tensor.ndim == 3:
                tensors |= {f"{name}[{index}]": one_of_stack(tensor, index) for index in range(len(tensor))}
            else:
                tensors[name] = tensor
        return {name: tensor.unconverted() for name, tensor in tensors.items() if isinstance(tensor, Deferred)}


@dataclass(frozen=True, eq=False)
class Pair:
    """A tensor of the copy, and the reference's."""

    name: str
    own: Deferred
    theirs: Deferred

    @property
    def is_quantized(self) -> bool:
        return any(source.weight.grid for source in (*self.own.sources(), *self.theirs.sources()))


@dataclass(frozen=True)
class Pairing:
    """The tensors of two checkpoints, set against each other."""

    pairs: list[Pair]
    missing: list[str]
    """What the reference uses and the copy lacks."""
    extra: list[str]


def pair_up(copy: Side, reference: Side) -> Pairing:
    """By their stored names. transformers is asked about the rest, which may only be renamed, joined or tied."""
    shared = [name for name in reference.stored if name in copy.stored and not _NO_WEIGHT.search(name)]
    pairs = [Pair(name, copy.tensor(name), reference.tensor(name)) for name in shared]
    extra = _only_in(copy, reference)
    missing = _only_in(reference, copy)
    if not extra and not missing:
        return Pairing(pairs, [], [])
    for pair in _as_loaded(copy, reference):
        if _stored_names(pair.own) != _stored_names(pair.theirs):
            pairs.append(pair)
            extra -= _stored_names(pair.own)
            missing -= _stored_names(pair.theirs)
    for name in sorted(extra & reference.loaded.keys()):  # a head that is tied, and was saved all the same
        pairs.append(Pair(name, copy.tensor(name), reference.loaded[name]))
        extra.remove(name)
    if reference.model:
        missing &= {name for tensor in reference.loaded.values() for name in _stored_names(tensor)}
    return Pairing(pairs, sorted(missing), sorted(extra))


def _only_in(side: Side, other: Side) -> set[str]:
    """A conversion may well drop a tower or a draft head, which no check runs."""
    names = side.stored.keys() - other.stored.keys()
    return {name for name in names if not _NO_WEIGHT.search(name) and not NOT_THE_DECODER.search(name)}


def _as_loaded(copy: Side, reference: Side) -> Iterator[Pair]:
    originals = {_WRAPPERS.sub("", name): tensor for name, tensor in reference.loaded.items()}
    for name, tensor in copy.loaded.items():
        original = originals.get(_WRAPPERS.sub("", name))
        if original is not None:
            yield Pair(name, tensor, original)


def _stored_names(tensor: Deferred) -> set[str]:
    return {source.name for source in tensor.sources()}
