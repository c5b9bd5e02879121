"""The files of a built engine, and the names and sizes of its tensors. Nothing here imports torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from enginegate.artifacts.model_files import read_json
from enginegate.errors import InputError
from enginegate.plan.records import Record, parse
from enginegate.plan.settings import Attention, Count, Dtype, Positive

Sizes = Sequence[int]
SizeProfile = Mapping[str, tuple[Sizes, Sizes, Sizes]]
"""For each input its minimum, optimal and maximum shape; for a shape tensor, its values."""

GRAPHS = "onnx-graphs"
ENGINES = "tensorrt-engines"
"""The two stages of a build."""
GRAPH = "model.onnx"
PLAN = "model.plan"
MANIFEST = "tensorrt.json"
GRAPH_AXES = ("dtype", "attention")
ENGINE_AXES = (*GRAPH_AXES, "max_batch_size", "max_seq_len", "max_input_len", "beams")
"""The settings that change each stage's result."""
_USUAL_LENGTH = 128
"""The prompt and the past that TensorRT tunes its kernels for."""


@dataclass(frozen=True)
class SerializedEngine:
    """A serialized engine, and the profiles that it was built with."""

    data: bytes | memoryview = field(repr=False)
    profiles: Sequence[SizeProfile] = ()


def within(sizes: Sizes, low: Sizes, high: Sizes) -> bool:
    """Whether there are as many sizes as bounds, and each lies between its own."""
    if not len(low) == len(sizes) == len(high):
        return False
    return all(least <= size <= most for least, size, most in zip(low, sizes, high, strict=True))


def choose_profile(profiles: Sequence[SizeProfile], sizes: Mapping[str, Sizes]) -> int:
    """The first profile that takes inputs of these sizes."""
    misfits = []
    for index, profile in enumerate(profiles or [{}]):
        outside = [name for name, (low, _, high) in profile.items() if not within(sizes[name], low, high)]
        if not outside:
            return index
        name = outside[0]
        low, _, high = profile[name]
        misfits.append(f"profile {index} takes {name} from {tuple(low)} to {tuple(high)}, not {tuple(sizes[name])}")
    raise InputError(f"the inputs fit no optimization profile: {'; '.join(misfits)}.")


def cache_names(when: Literal["past", "present"], layers: int) -> list[str]:
    """The graph's names for the cache that it takes or gives: each layer's keys, then its values."""
    return [f"{when}.{layer}.{part}" for layer in range(layers) for part in ("key", "value")]


class EngineManifest(Record):
    """What an engine was built with."""

    version: Literal[1] = 1
    dtype: Dtype
    attention: Attention
    max_batch_size: Positive
    max_seq_len: Positive
    max_input_len: Count
    beams: Positive
    max_length: Positive
    """`max_seq_len`, or the model's own limit if that is less."""
    cache: tuple[tuple[Positive, Positive], ...]
    """The heads and the head size of each tensor of `cache_names`."""
    library: str
    plan_bytes: int = 0

    @classmethod
    def read(cls, folder: Path) -> "EngineManifest":
        if not (folder / MANIFEST).is_file():
            raise InputError(f"{folder} has no {MANIFEST}. Give a folder that the tensorrt backend built.")
        manifest = parse(cls, read_json(folder / MANIFEST), lambda keys: f"{folder / MANIFEST}: {keys[0]}")
        if not (folder / PLAN).is_file() or (folder / PLAN).stat().st_size != manifest.plan_bytes:
            raise InputError(f"{folder / PLAN} is missing or damaged. Copy or build the engine again.")
        return manifest

    @property
    def layers(self) -> int:
        return len(self.cache) // 2

    @property
    def max_prompt(self) -> int:
        return min(self.max_input_len or self.max_length, self.max_length)

    def profiles(self) -> list[SizeProfile]:
        """The optimization profiles: one to decode a batch, and one to prefill a prompt.

        One for both would plan for their product.
        """
        rows = max(self.max_batch_size, self.beams)
        longest_past = self.max_length - 1
        usual = min(_USUAL_LENGTH, longest_past, self.max_prompt)
        decode = _profile(
            low=self._shapes(batch=1, length=1, past=0),
            best=self._shapes(batch=rows, length=1, past=usual),
            high=self._shapes(batch=rows, length=1, past=longest_past),
        )
        prefill = _profile(
            low=self._shapes(batch=1, length=1, past=0),
            best=self._shapes(batch=1, length=usual, past=0),
            high=self._shapes(batch=1, length=self.max_prompt, past=longest_past),
        )
        return [decode, prefill]

    def _shapes(self, batch: int, length: int, past: int) -> dict[str, tuple[int, ...]]:
        cache = zip(cache_names("past", self.layers), self.cache, strict=True)
        return {
            "input_ids": (batch, length),
            "position_ids": (batch, length),
            "attention_mask": (batch, past + length),
            "logit_rows": (length,),
            **{name: (batch, heads, past, size) for name, (heads, size) in cache},
        }


def _profile(low: Mapping[str, Sizes], best: Mapping[str, Sizes], high: Mapping[str, Sizes]) -> SizeProfile:
    return {name: (low[name], best[name], high[name]) for name in low}
