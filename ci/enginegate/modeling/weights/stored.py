"""The one interface to a checkpoint in any format: each tensor's exact values, and how each layer rounds its inputs.

A reader only describes the files. Nothing large is read until a `Weight` is asked for its values, so a model of any
size can be opened.
"""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch

from enginegate.artifacts.model_files import tensor_header, tensor_start, weight_files
from enginegate.errors import InputError
from enginegate.launch.blame import OurLimit
from enginegate.modeling.export import Grid, KvScales

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
"""By safetensors' names for them."""

Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Part:
    """One tensor as it lies in a file."""

    file: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def row(self, index: int) -> "Part":
        """What `tensor[index]` would be, such as one expert of a stack."""
        return Part(self.file, self.offset + index * self.nbytes // self.shape[0], self.dtype, self.shape[1:])

    def read(self) -> torch.Tensor:
        stored = torch.empty(self.nbytes, dtype=torch.uint8)
        self.read_into(stored, 0)
        return self.from_bytes(stored)

    def read_into(self, buffer: torch.Tensor, start: int) -> None:
        """Fill a buffer with the tensor's bytes from `start` on. Unlike a mapped file, this takes no other memory."""
        wanted = buffer.numpy().data
        with self.file.open("rb", buffering=0) as stream:
            while wanted:
                count = os.preadv(stream.fileno(), [wanted], self.offset + start)
                if not count:
                    raise InputError(f"{self.file} is damaged. Download or save it again.")
                start += count
                wanted = wanted[count:]

    def from_bytes(self, stored: torch.Tensor) -> torch.Tensor:
        return stored.view(self.dtype).view(self.shape)


@dataclass(frozen=True)
class Inputs:
    """How a layer's inputs are rounded before they meet its weights. Each token is a row of the grid."""

    grid: Grid
    scale: Part | None = None
    """The one calibrated scale, by which codes are multiplied. With none, the engine finds scales as it runs."""
    divides: bool = False
    """The checkpoint stores the reciprocal of that scale."""

    def read_scale(self) -> torch.Tensor | None:
        if self.scale is None:
            return None
        stored = self.scale.read().float().reshape(())
        return 1 / stored if self.divides else stored


@dataclass(frozen=True, kw_only=True, eq=False)
class Weight:
    """One tensor of the model, and how to get its values from what is stored."""

    shape: tuple[int, ...]
    """As an unquantized checkpoint of this model would have it."""
    parts: Mapping[str, Part]
    """What must be read. The bulk of a quantized tensor is called `codes`."""
    decode: Callable[[Tensors], torch.Tensor]
    """Takes the parts, all on one device and not to be changed, and gives the values there, in `dtype`."""
    dtype: torch.dtype = torch.float32
    grid: Grid | None = None
    """How it is quantized, as a matrix of (outputs, inputs). None if it is not."""
    inputs: Inputs | None = None
    smoothing: Part | None = None
    """SmoothQuant's or AWQ's factor for each input channel, applied before the inputs are rounded."""
    positive: tuple[str, ...] = ()
    """The parts that are scales, all of whose values must be above zero."""
    is_product: bool = False
    """Its values are simply `codes`, of (outputs, inputs), times `scale`, so an FP8 or INT8 kernel can take both."""

    @classmethod
    def plain(cls, part: Part) -> "Weight":
        return cls(shape=part.shape, parts={"values": part}, decode=_as_stored, dtype=part.dtype)

    def values(self) -> torch.Tensor:
        """Read and decode it on the CPU."""
        return self.decode({name: part.read() for name, part in self.parts.items()})


Stack = tuple[Weight, ...]
"""A layer's experts, where a checkpoint holds them in one tensor. Each can be read without the others."""


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A model's files, as any format's reader describes them."""

    weights: Mapping[str, Weight | Stack]
    """By the names that an unquantized checkpoint of this model has."""
    kv_scales: KvScales = field(default_factory=dict)
    """A layer that has none uses 1.0, if the cache is quantized at all."""
    rescales: Literal["nothing", "columns", "rows and columns"] = "nothing"
    """Which way the quantizer may have moved factors between a layer's norms and its matrices, as AWQ does."""

    def every_weight(self) -> list[Weight]:
        found: list[Weight] = []
        for entry in self.weights.values():
            found += entry if isinstance(entry, tuple) else [entry]
        return found


def stored_parts(folder: Path) -> dict[str, Part]:
    """Every tensor of a folder's safetensors files."""
    parts = {}
    for file in weight_files(folder):
        start = tensor_start(file)
        for name, tensor in tensor_header(file).items():
            if tensor["dtype"] not in _DTYPES:
                raise OurLimit.because(f"it cannot read {name} of {folder}, which is stored as {tensor['dtype']}.")
            offset = start + tensor["data_offsets"][0]
            parts[name] = Part(file, offset, _DTYPES[tensor["dtype"]], tuple(tensor["shape"]))
    return parts


def unquantized(parts: Mapping[str, Part]) -> dict[str, Weight | Stack]:
    """The tensors that a format's reader has left, which must all be ordinary ones."""
    weights: dict[str, Weight | Stack] = {}
    for name, part in parts.items():
        is_narrow = part.dtype.itemsize == 1 or part.dtype == torch.int32
        # Taken as they are, codes would be read as weights, and the engine would get the blame. Old GPT-2 and
        # GPT-NeoX checkpoints hold their causal masks, which have four dimensions.
        if "weight_scale" in name or (is_narrow and len(part.shape) in (2, 3)):
            raise OurLimit.because(f"it cannot read the quantized tensor {name} of {part.file.parent}.")
        if "experts" in name and len(part.shape) == 3:
            weights[name] = tuple(Weight.plain(part.row(index)) for index in range(part.shape[0]))
        else:
            weights[name] = Weight.plain(part)
    return weights


def _as_stored(parts: Tensors) -> torch.Tensor:
    return parts["values"]
