"""Tells whether two machines' folders hold the same model, without reading all of a large one."""

import fnmatch
import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from enginegate.artifacts.digests import key_of
from enginegate.artifacts.model_files import MORE_TEMPLATES, tensor_header, tensor_start, weight_files
from enginegate.errors import InputError

# Recordings hold these hashes, so a change to any constant below needs a new version of their format.
_DESCRIBING = (
    *("config.json", "generation_config.json", "hf_quant_config.json", "quantize_config.json", "quant_config.json"),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model"),
    *("*.tiktoken", "chat_template.*", f"{MORE_TEMPLATES}/*.jinja", "adapter_config.json"),
)
"""The files of a configuration and a tokenizer."""
WHOLE_BYTES = 2**30
"""Weights of up to this size are read whole. Larger ones are sampled."""
_SAMPLE_BYTES = 2**12
_HEAD_BYTES = 2**25
"""The start of a file that is not safetensors is read whole, since that is where GGUF keeps its settings."""
_STRIDE_BYTES = 2**22
"""After that, such a file gives a sample at each of these steps."""

_REPEATED_BY = {
    "tokenizer.json": ("vocab.*", "merges.txt", "*.model", "added_tokens.json"),
    "tokenizer_config.json": ("special_tokens_map.json",),
    "config.json": ("generation_config.json",),
}
"""For each file, those that a recording machine could do without while it had that one."""
_BLOCK_BYTES = 2**24
_READERS = 8

_Span = tuple[int, int]
"""The offset and the length of some bytes of a file."""


@dataclass(frozen=True)
class Identity:
    """What a model, a checkpoint or an adapter is known by on any machine."""

    files: Mapping[str, str]
    """The hash of each file of its configuration and tokenizer."""
    weights: str | None
    """A hash of its weights, if they were at hand."""

    @classmethod
    def of(cls, folder: Path) -> "Identity":
        try:
            weights = _weights(folder)
        except InputError:  # some shards are missing, as in a download that took only the small files
            weights = None
        return cls(_describing_files(folder), weights)

    def require_same_files(self, folder: Path) -> None:
        """Raise an InputError unless the folder has this configuration and tokenizer."""
        here = _describing_files(folder)
        for name, digest in self.files.items():
            if name not in here:
                raise InputError(f"{folder} lacks the {name} that was recorded")
            if here[name] != digest:
                raise InputError(f"{folder} has another {name} than the one that was recorded")
        harmless = [pattern for name in self.files for pattern in _REPEATED_BY.get(name, ())]
        for name in sorted(here.keys() - self.files.keys()):
            if not any(fnmatch.fnmatch(name, pattern) for pattern in harmless):
                raise InputError(f"{folder} has a {name}, which the recording machine did not have")

    def require_same_weights(self, folder: Path) -> None:
        """Raise an InputError unless the folder has weights, and these ones if they are known."""
        if not _weight_files(folder):
            raise InputError(f"{folder} holds no weights")
        if self.weights and _weights(folder) != self.weights:
            raise InputError(f"{folder} has other weights than those that were recorded")


def _describing_files(folder: Path) -> dict[str, str]:
    if any(file.suffix == ".gguf" for file in _weight_files(folder)):
        return {}  # they are made from the file, and differ from one release of transformers to the next
    files = sorted({file for pattern in _DESCRIBING for file in folder.glob(pattern) if file.is_file()})
    return {str(file.relative_to(folder)): _digest(file, [(0, file.stat().st_size)]) for file in files}


def _weight_files(folder: Path) -> list[Path]:
    files = weight_files(folder)
    for pattern in ("pytorch_model*.bin", "adapter_model.bin", "*.gguf"):
        files = files or sorted(folder.glob(pattern))
    if missing := [file for file in files if not file.is_file()]:
        raise InputError(f"{missing[0]} is a link to nothing")
    return files


def _weights(folder: Path) -> str | None:
    """It does not depend on how the tensors are shared out among safetensors files."""
    files = _weight_files(folder)
    if not files:
        return None
    is_whole = sum(file.stat().st_size for file in files) <= WHOLE_BYTES

    def digests_in(file: Path) -> list[str]:
        if file.suffix == ".safetensors":
            return list(_tensor_digests(file, is_whole))
        size = file.stat().st_size
        samples = [(offset, _SAMPLE_BYTES) for offset in range(_HEAD_BYTES, size, _STRIDE_BYTES)]
        spans = [(0, size)] if is_whole else [(0, _HEAD_BYTES), *samples]
        return [key_of([size, _digest(file, spans)])]

    with ThreadPoolExecutor(_READERS) as threads:
        return key_of(sorted(digest for digests in threads.map(digests_in, files) for digest in digests))


def _tensor_digests(file: Path, is_whole: bool) -> Iterator[str]:
    """A sample is a tensor's start, middle and end, so no tensor can be exchanged or rescaled unseen."""
    start = tensor_start(file)
    for name, tensor in tensor_header(file).items():
        first, last = (start + offset for offset in tensor["data_offsets"])
        spans = [(first, last - first)]
        if not is_whole and last - first > 3 * _SAMPLE_BYTES:
            offsets = (first, first + (last - first) // 2, last - _SAMPLE_BYTES)
            spans = [(offset, _SAMPLE_BYTES) for offset in offsets]
        yield key_of([name, tensor["dtype"], tensor["shape"], _digest(file, spans)])


def _digest(file: Path, spans: Sequence[_Span]) -> str:
    digest = hashlib.sha256()
    try:
        with file.open("rb", buffering=0) as stream:
            for start, length in spans:
                for offset in range(start, start + length, _BLOCK_BYTES):
                    digest.update(os.pread(stream.fileno(), min(_BLOCK_BYTES, start + length - offset), offset))
    except OSError as error:
        raise InputError(f"{file}: cannot be read ({error.strerror})") from None
    return digest.hexdigest()
