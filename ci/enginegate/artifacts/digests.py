"""Hashes of values and of files. Weights are large, so their hashes are remembered."""

import contextlib
import hashlib
import json
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

_HASH = re.compile(r"[0-9a-f]{32}")
_ABSENT = "absent"


def key_of(inputs: object) -> str:
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:32]


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """One phrase for each input that differs, such as `versions.torch: "2.11" -> "2.13"`."""
    before, after = dict(_leaves(old)), dict(_leaves(new))
    changes = []
    for name in sorted(before.keys() | after.keys()):
        was, now = before.get(name, _ABSENT), after.get(name, _ABSENT)
        if was != now:
            readable = len(was + now) < 100 and not _HASH.search(was + now)
            changes.append(f"{name}: {was} -> {now}" if readable else f"{name} changed")
    return changes


def _leaves(inputs: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in inputs.items():
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", json.dumps(value, sort_keys=True)


REMEMBERED_ABOVE = 2**24
_KEPT_SECONDS = 30 * 86400
_READERS = 8


class Digests:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def of(self, file: Path, reread: bool = False) -> str:
        stat = file.stat()
        # Every write moves ctime, and no program can set it back. Renaming the file's folder leaves it alone.
        identity = [file.name, stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        memo = self._folder / key_of(identity) if stat.st_size > REMEMBERED_ABOVE else None
        if memo and not reread:
            with contextlib.suppress(OSError, ValueError):
                if len(known := memo.read_text()) == 64 and int(known, 16):
                    return known
        digest = hashlib.sha256()
        with file.open("rb") as stream:
            while block := stream.read(2**22):
                digest.update(block)
            if memo:
                with contextlib.suppress(OSError):  # with no room for the memo, the file is read again next time
                    os.fsync(stream.fileno())  # or after a power cut the memo could vouch for data never written
                    self._folder.mkdir(parents=True, exist_ok=True)
                    memo.write_text(digest.hexdigest())
        return digest.hexdigest()

    def of_all(self, files: Iterable[Path]) -> dict[Path, str]:
        """One core hashes about a gigabyte a second, so a model's shards are read at once."""
        files = list(files)
        if sum(file.stat().st_size > REMEMBERED_ABOVE for file in files) < 2:
            return {file: self.of(file) for file in files}
        threads = ThreadPoolExecutor(_READERS)
        try:
            return dict(zip(files, threads.map(self.of, files), strict=True))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)  # an interrupt must not wait for them

    def forget_old(self) -> None:
        for memo in self._folder.glob("*"):
            with contextlib.suppress(OSError):
                if time.time() - memo.stat().st_mtime > _KEPT_SECONDS:
                    memo.unlink()
