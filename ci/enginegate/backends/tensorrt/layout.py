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


@dataclass(frozen=True)
class SerializedEngine:
    """A serialized engine, and the profiles that it was built with."""

    data: bytes | memoryview = field(repr=False)
    profiles: Sequence[SizeProfile] = ()


def within(sizes: Sizes, low: Sizes, high: Sizes) -> bool:
    return len(low) == len(sizes) == len(high) and all(a <= b <= c for a, b, c in zip(low, sizes, high, strict=True))


def choose_profile(profiles: Sequence[SizeProfile], sizes: Mapping[str, Sizes]) -> int:
    """The first profile that takes inputs of these sizes."""
    misfits = []
    for index, profile in enumerate(profiles or [{}]):
        outside = [name for name, (low, _, high) in profile.items() if not within(sizes[name], low, high)]
        if not outside:
            return index
        low, _, high = profile[name := outside[0]]
        misfits.append(f"profile {index} takes {name} from {tuple(low)} to {tuple(high)}, not {tuple(sizes[name])}")
    raise InputError(f"the inputs fit no optimization profile: {'; '.join(misfits)}.")


GRAPHS, ENGINES = "onnx-graphs", "tensorrt-engines"
"""The two stages of a build."""
GRAPH = "model.onnx"
PLAN = "model.plan"
MANIFEST = "tensorrt.json"
GRAPH_AXES = ("dtype", "attention")
ENGINE_AXES = (*GRAPH_AXES, "max_batch_size", "max_seq_len", "max_input_len", "beams")
_USUAL_LENGTH = 128
"""The prompt and the past that TensorRT tunes its kernels for."""


def cache_names(when: Literal["past", "present"], layers: int) -> list[str]:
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
        """One for decoding a batch and one for prefilling a prompt. One for both would plan for their product."""
        longest, rows = self.max_length, max(self.max_batch_size, self.beams)
        usual = min(_USUAL_LENGTH, longest - 1, self.max_prompt)
        decode = ((1, 1, 0), (rows, 1, usual), (rows, 1, longest - 1))
        prefill = ((1, 1, 0), (1, usual, 0), (1, self.max_prompt, longest - 1))
        profiles: list[SizeProfile] = []
        for corners in (decode, prefill):
            low, best, high = (self._shapes(*corner) for corner in corners)
            profiles.append({name: (low[name], best[name], high[name]) for name in low})
        return profiles

    def _shapes(self, batch: int, length: int, past: int) -> dict[str, tuple[int, ...]]:
        cache = zip(cache_names("past", self.layers), self.cache, strict=True)
        return {
            "input_ids": (batch, length),
            "position_ids": (batch, length),
            "attention_mask": (batch, past + length),
            "logit_rows": (length,),
            **{name: (batch, heads, past, size) for name, (heads, size) in cache},
        }
