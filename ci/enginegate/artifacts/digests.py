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

KEY_LENGTH = 32
"""The hexadecimal digits in a key."""
REMEMBERED_ABOVE = 2**24
"""The hash of a file with more bytes than this is remembered. A smaller file is read each time."""
_KEPT_SECONDS = 30 * 86400
"""A remembered hash that is older than this is removed when the store is pruned."""
_READERS = 8
"""How many large files are hashed at once."""
_BLOCK_BYTES = 2**22
_SHA256_DIGITS = 64
_READABLE_BELOW = 100
"""A change is shown with its two values only if together they have fewer characters than this."""
_HASH = re.compile(rf"[0-9a-f]{{{KEY_LENGTH}}}")
_ABSENT = "absent"


def key_of(inputs: object) -> str:
    """A hash of any value that JSON can hold. The order of keys in a mapping does not count."""
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:KEY_LENGTH]


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """One phrase for each input that differs, such as `versions.torch: "2.11" -> "2.13"`."""
    old_values = dict(_leaves(old))
    new_values = dict(_leaves(new))
    changes = []
    for name in sorted(old_values.keys() | new_values.keys()):
        before = old_values.get(name, _ABSENT)
        after = new_values.get(name, _ABSENT)
        if before == after:
            continue
        both = before + after
        if len(both) < _READABLE_BELOW and not _HASH.search(both):
            changes.append(f"{name}: {before} -> {after}")
        elif _ABSENT in (before, after):
            changes.append(f"{name} was {'added' if before == _ABSENT else 'removed'}")
        else:
            changes.append(f"{name} changed")
    return changes


def _leaves(inputs: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each value within nested mappings, as JSON, under its dotted name."""
    for name, value in inputs.items():
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", json.dumps(value, sort_keys=True)


class Digests:
    """Hashes files, and keeps the hash of each large one in a memo in `folder` until that file changes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def of(self, file: Path, reread: bool = False) -> str:
        """The file's SHA-256. With `reread`, a remembered one is not trusted."""
        memo = self._memo(file)
        if memo and not reread:
            with contextlib.suppress(OSError, ValueError):
                known = memo.read_text()
                # A damaged memo is short, all zeros or not hexadecimal.
                if len(known) == _SHA256_DIGITS and int(known, 16):
                    return known
        digest = hashlib.sha256()
        with file.open("rb") as stream:
            while block := stream.read(_BLOCK_BYTES):
                digest.update(block)
            if memo:
                with contextlib.suppress(OSError):  # with no room for the memo, the file is read again next time
                    os.fsync(stream.fileno())  # or after a power cut the memo could vouch for data never written
                    self._folder.mkdir(parents=True, exist_ok=True)
                    memo.write_text(digest.hexdigest())
        return digest.hexdigest()

    def of_all(self, files: Iterable[Path]) -> dict[Path, str]:
        """Each file's SHA-256. One core hashes about a gigabyte a second, so a model's shards are read at once."""
        files = list(files)
        large = [file for file in files if file.stat().st_size > REMEMBERED_ABOVE]
        if len(large) < 2:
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

    def _memo(self, file: Path) -> Path | None:
        """Where the hash of the file as it is at present is remembered, or None for a small file."""
        stat = file.stat()
        if stat.st_size <= REMEMBERED_ABOVE:
            return None
        # Every write moves ctime, and no program can set it back. Renaming the file's folder leaves it alone.
        identity = [file.name, stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        return self._folder / key_of(identity)
