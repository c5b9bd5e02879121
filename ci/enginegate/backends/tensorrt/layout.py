"""The files of a built engine, and the names and sizes of its tensors. Nothing here imports torch."""

from pathlib import Path
from typing import Literal

from enginegate.backends.tensorrt.profiles import Profile
from enginegate.errors import InputError
from enginegate.models.folder import read_json
from enginegate.plan.records import Record, parse
from enginegate.plan.settings import Attention, Count, Dtype, Positive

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


class Manifest(Record):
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
    def read(cls, folder: Path) -> "Manifest":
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

    def profiles(self) -> list[Profile]:
        """One for decoding a batch and one for prefilling a prompt. One for both would plan for their product."""
        longest, rows = self.max_length, max(self.max_batch_size, self.beams)
        usual = min(_USUAL_LENGTH, longest - 1, self.max_prompt)
        decode = ((1, 1, 0), (rows, 1, usual), (rows, 1, longest - 1))
        prefill = ((1, 1, 0), (1, usual, 0), (1, self.max_prompt, longest - 1))
        profiles: list[Profile] = []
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
