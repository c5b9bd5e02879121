"""Reads a checkpoint's tensors onto a device in the background, while the caller computes."""

import functools
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from enginegate.modeling.deferred import Held
from enginegate.modeling.weights.stored import Part

_CHUNK_BYTES = 2**25
_MOST_THREADS = 12
"""One thread copies a few GB a second out of the page cache, and the bus takes about 50."""
_own = threading.local()
"""Each thread's pinned buffer and stream, which is all the host memory that reading to a GPU takes."""


class Reading:
    """Some parts on their way to a device. It starts at once."""

    def __init__(self, parts: Iterable[Part], device: torch.device) -> None:
        self._bytes = {part: torch.empty(part.nbytes, dtype=torch.uint8, device=device) for part in set(parts)}
        # The allocator may hand out memory that queued kernels still use, so the copies wait for those.
        allocated = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
        self._chunks: list[Future[None]] = []
        for part in sorted(self._bytes, key=lambda part: (part.file, part.offset)):
            for start in range(0, part.nbytes, _CHUNK_BYTES):
                target = self._bytes[part][start : start + _CHUNK_BYTES]
                self._chunks.append(_threads().submit(_read_chunk, part, start, target, allocated))

    def result(self) -> Held:
        for chunk in self._chunks:
            chunk.result()
        return {part: part.from_bytes(stored) for part, stored in self._bytes.items()}


def in_turn(groups: Sequence[Iterable[Part]], device: torch.device) -> Iterator[Held]:
    """Yields each group of parts, and reads the next while the caller works on it."""
    ahead = [Reading(group, device) for group in groups[:1]]
    for index in range(len(groups)):
        ahead += [Reading(group, device) for group in groups[index + 1 : index + 2]]
        yield ahead.pop(0).result()


@functools.cache
def _threads() -> ThreadPoolExecutor:
    cores = len(os.sched_getaffinity(0))
    return ThreadPoolExecutor(min(_MOST_THREADS, max(2, cores)), thread_name_prefix="reading")


def _read_chunk(part: Part, start: int, target: torch.Tensor, allocated: torch.cuda.Event | None) -> None:
    if allocated is None:
        part.read_into(target, start)
        return
    if not hasattr(_own, "pinned"):
        _own.stream = torch.cuda.Stream(target.device)
        _own.pinned = torch.empty(_CHUNK_BYTES, dtype=torch.uint8, pin_memory=True)
    pinned = _own.pinned[: len(target)]
    part.read_into(pinned, start)
    with torch.cuda.stream(_own.stream):
        _own.stream.wait_event(allocated)
        target.copy_(pinned, non_blocking=True)
    _own.stream.synchronize()
