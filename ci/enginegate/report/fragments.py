"""Finds the parts of secrets in a text that has cut, wrapped or split them.

Only letters and digits are compared, so line breaks, indentation, quotes and a diff's marks between them hide nothing.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

SHORTEST = 8
"""The fewest letters and digits of a secret that are worth hiding."""
_SHORTEST_PLAIN = 12
"""The same for a part that is made of words or of digits alone, which other texts may hold by chance."""
_BLOCK = 4
"""A part of `SHORTEST` bytes holds one of the blocks of this size into which a text divides."""
_CHUNK = 2**20
_OVERLAP = 2**12

_IS_COMPARED = bytes(byte >= 0x80 or chr(byte).isalnum() for byte in range(256))
_NOT_COMPARED = bytes(byte for byte in range(256) if not _IS_COMPARED[byte])
_LOWER_CASE = bytes(range(256)).lower()
_FILLERS = (b"\nE ", b"\\nE ", b"\\n", b"\\r", b"\\t")
"""Letters that wrapping adds: pytest's mark before each line of an error, and escaped white space."""
_COLOUR = re.compile(rb"(?:\x1b|\\x1b|\\u001b)\[[0-9;]*[mK]")
_SEGMENT = re.compile(rb"[A-Za-z0-9\x80-\xff]+")
_WORD = re.compile(rb"(?:[A-Z]?[a-z]{1,13}|[A-Z]{1,13})?\d{0,4}")
_ELLIPSES = (b"...", "…".encode())
_NEAR = 6
"""How many bytes beside a part are searched for an ellipsis."""


@dataclass(frozen=True)
class _Secret:
    """A secret as it is compared."""

    letters: bytes
    random: bytes
    """For each of the letters, 1 unless it is in a segment that reads as a word, such as `test` or `float16`."""
    words_count: bool
    """Whether a part that has only words is worth hiding."""

    @classmethod
    def of(cls, secret: bytes, words_count: bool) -> "_Secret":
        segments = _SEGMENT.findall(_without_fillers(secret))
        random = b"".join(bytes([not _WORD.fullmatch(segment)]) * len(segment) for segment in segments)
        return cls(b"".join(segments).lower(), random, words_count)


class Fragments:
    """Searches for parts of some secrets. The time grows with the text, and hardly with the number of secrets."""

    def __init__(self, secrets: Iterable[bytes], doubtful: Iterable[bytes] = ()) -> None:
        """The `doubtful` ones may be mere names, so only their parts that look random are searched for."""
        every = {_Secret.of(secret, True) for secret in secrets} | {_Secret.of(secret, False) for secret in doubtful}
        self._places: dict[bytes, list[tuple[_Secret, int]]] = {}
        """For each block, where the secrets have it."""
        for secret in every:
            for offset in range(len(secret.letters) - _BLOCK + 1):
                self._places.setdefault(secret.letters[offset : offset + _BLOCK], []).append((secret, offset))
        self._by_number = {memoryview(block).cast("I")[0]: block for block in self._places}
        self._numbers = frozenset(self._by_number)

    def __bool__(self) -> bool:
        return bool(self._places)

    def spans(self, data: bytes | memoryview) -> list[tuple[int, int]]:
        """Where each part starts and ends, in order. Parts that overlap are joined."""
        found = []
        for base in range(0, len(data), _CHUNK):
            chunk = bytes(data[base : base + _CHUNK + _OVERLAP])
            found += [(base + start, base + end) for start, end in self._spans_in(_without_fillers(chunk))]
        joined: list[tuple[int, int]] = []
        for start, end in sorted(found):
            if joined and start <= joined[-1][1]:
                joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
            else:
                joined.append((start, end))
        return joined

    def _spans_in(self, data: bytes) -> Iterator[tuple[int, int]]:
        letters = data.translate(_LOWER_CASE, _NOT_COMPARED)
        positions: list[int] = []
        for first, length, random in self._shared_runs(letters):
            positions = positions or list(itertools.compress(range(len(data)), data.translate(_IS_COMPARED)))
            start = positions[first]
            end = positions[first + length - 1] + 1
            beside = data[max(start - _NEAR, 0) : end + _NEAR]
            if random or length >= _SHORTEST_PLAIN or any(ellipsis in beside for ellipsis in _ELLIPSES):
                yield start, end

    def _shared_runs(self, letters: bytes) -> Iterator[tuple[int, int, bool]]:
        """The start and length of each long run that a secret has too, and whether that part of it looks random."""
        whole_blocks = memoryview(letters)[: len(letters) - len(letters) % _BLOCK]
        # For each way of laying a secret against the text, the last run that was found there.
        last_runs: dict[tuple[_Secret, int], range] = {}
        for number in self._numbers.intersection(whole_blocks.cast("I")):
            block = self._by_number[number]
            for found in re.finditer(block, letters):
                for secret, offset in self._places[block]:
                    shift = found.start() - offset
                    if offset in last_runs.get((secret, shift), ()):
                        continue
                    start, end = _run_around(offset, secret.letters, letters, shift)
                    last_runs[secret, shift] = range(start, end)
                    if end - start >= SHORTEST:
                        random = sum(secret.random[start:end]) >= _BLOCK and not secret.letters[start:end].isdigit()
                        if random or secret.words_count:
                            yield start + shift, end - start, random


def _run_around(offset: int, secret: bytes, letters: bytes, shift: int) -> tuple[int, int]:
    """How far, on both sides of a shared block, the secret agrees with the letters that lie `shift` further on."""
    start = offset
    while start > max(0, -shift) and secret[start - 1] == letters[start - 1 + shift]:
        start -= 1
    end = offset + _BLOCK
    while end < min(len(secret), len(letters) - shift) and secret[end] == letters[end + shift]:
        end += 1
    return start, end


def _without_fillers(data: bytes) -> bytes:
    """Spaces take their place, so that all else stays where it is."""
    for filler in _FILLERS:
        data = data.replace(filler, b" " * len(filler))
    if b"\x1b" in data or b"1b[" in data:
        data = _COLOUR.sub(lambda found: b" " * len(found[0]), data)
    return data
