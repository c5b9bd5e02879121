"""What a GGUF model's files say of themselves: the metadata, and where each tensor lies."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from enginegate.errors import InputError

_REQUIRED = object()
_UNKNOWN_TYPE = "is not a valid GGMLQuantizationType"


@dataclass(frozen=True)
class Tensor:
    """One tensor, and its place."""

    file: int
    """Which of the model's files holds it."""
    offset: int
    kind: str
    """ggml's name for its type, such as Q4_K."""
    shape: tuple[int, ...]
    """In torch's order, which is the reverse of ggml's."""


class Header:
    """The header of a model, which may be split over several files. It notes which keys have been asked for."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.file = files[0]
        self._readers = [_open(file) for file in files]
        self._fields = self._readers[0].fields
        self._asked: set[str] = set()
        self.tensors = {
            tensor.name: Tensor(index, tensor.data_offset, tensor.tensor_type.name, tuple(tensor.shape.tolist()[::-1]))
            for index, reader in enumerate(self._readers)
            for tensor in reader.tensors
        }
        self._require_all_parts(len(files))
        self.architecture: str = self.get("general.architecture")
        if (kind := self.get("general.type", "model")) != "model":
            raise InputError(f"{self.file} holds no model: its general.type is {kind}. Give the model's own file.")

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        """A value of the metadata. With no default, the file must have it."""
        self._asked.add(key)
        if key not in self._fields:
            if default is _REQUIRED:
                raise InputError(f"{self.file} lacks the key {key}. Convert the model again.")
            return default
        try:
            value = self._fields[key].contents()
        except UnicodeDecodeError:
            raise _damaged(self.file) from None
        if self._fields[key].types == [gguf.GGUFValueType.FLOAT32]:
            return float(str(np.float32(value)))  # 0.6, and not 0.6000000238418579
        return value

    def own(self, key: str, default: Any = _REQUIRED) -> Any:
        """One value for the whole model, under the architecture's name."""
        value = self.get(f"{self.architecture}.{key}", default)
        if not isinstance(value, list):
            return value
        if len(set(value)) != 1:
            raise self.refusal(f"a {self.architecture}.{key} that differs from layer to layer")
        return value[0]

    def size(self, key: str, default: Any = _REQUIRED) -> int:
        """One of the architecture's keys that must be a whole number above zero."""
        value = self.own(key, default)
        if not isinstance(value, int) or value < 1:
            raise InputError(f"{self.file}: {self.architecture}.{key} is {value}. Convert the model again.")
        return value

    def require(self, key: str, value: object) -> None:
        """Refuse the file if it gives one of the architecture's keys any other value."""
        if (stated := self.own(key, value)) != value:
            raise self.refusal(f"{self.architecture}.{key} = {stated}")

    def require_all_read(self) -> None:
        """Refuse the file if it has a key for the architecture that nobody has asked for."""
        left = [key for key in self._fields if key.startswith(f"{self.architecture}.") and key not in self._asked]
        if left:
            raise self.refusal(f"the key {left[0]}")

    def values(self, name: str) -> list[float]:
        """A small tensor's values."""
        (tensor,) = (one for one in self._readers[self.tensors[name].file].tensors if one.name == name)
        return list(gguf.dequantize(tensor.data, tensor.tensor_type).ravel().tolist())

    def refusal(self, what: str) -> InputError:
        return _refusal(self.file, what)

    def _require_all_parts(self, found: int) -> None:
        count = self.get("split.count", 0) or 1
        if count != found or self.get("split.no", 0):
            raise InputError(
                f"{self.file} is one of {count} parts of a model. Keep them in one folder, under names such as "
                f"NAME-00001-of-{count:05}.gguf, and give the first."
            )
        if self.get("split.tensors.count", len(self.tensors)) != len(self.tensors):
            raise InputError(f"{self.file} and the parts beside it are not of one model. Download them again.")


def _open(file: Path) -> Any:
    try:
        reader = gguf.GGUFReader(file)
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        if _UNKNOWN_TYPE in str(error):
            raise _refusal(file, f"a type of tensor that the installed gguf package does not know ({error})") from None
        raise _damaged(file) from None
    if reader.endianess != gguf.GGUFEndian.LITTLE:
        raise _refusal(file, "big-endian numbers")
    return reader


def _damaged(file: Path) -> InputError:
    return InputError(f"{file} is damaged or cut short. Download or convert it again.")


def _refusal(file: Path, what: str) -> InputError:
    return InputError(
        f"{file}: enginegate cannot read a GGUF file with {what}. That is its own limit, and no fault of the file. "
        "To judge a server all the same, name the original model, with --quant int4_awq or int8_wo."
    )
