"""The results of cases that passed, for `--reuse`. Losing one only means that its case runs again."""

import contextlib
import os
import time
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from enginegate.artifacts.digests import key_of

_KEPT_SECONDS = 30 * 86400
"""A pass that is older than this is removed when the store is pruned."""


class PassedCase(BaseModel, frozen=True):
    """What `--reuse` needs to report a case that passed without running it again."""

    version: Literal[1] = 1
    files: str
    """A digest of the weights, adapters, prompts and data sets."""
    run: str
    checks: list[str]
    """All that ran. Those without a result were skipped."""
    results: dict[str, dict[str, Any]]


class StoredPasses:
    """A folder with a file for each pass. Its first line is a checksum of the key and the rest, so damage shows."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, key: str) -> PassedCase | None:
        with contextlib.suppress(OSError, ValueError):
            checksum, _, text = (self._folder / key).read_text(encoding="utf-8").partition("\n")
            if checksum == key_of([key, text]):
                return PassedCase.model_validate_json(text)
        return None

    def put(self, key: str, passed: PassedCase) -> None:
        text = passed.model_dump_json()
        partial = self._folder / f"{key}.{os.getpid()}"
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            partial.write_text(f"{key_of([key, text])}\n{text}", encoding="utf-8")
            partial.replace(self._folder / key)

    def forget(self, key: str) -> None:
        """Remove a pass. Raises OSError if it stays."""
        if self.get(key):
            (self._folder / key).unlink(missing_ok=True)

    def forget_old(self, everything: bool = False) -> None:
        for record in self._folder.glob("*"):
            with contextlib.suppress(OSError):
                if everything or time.time() - record.stat().st_mtime > _KEPT_SECONDS:
                    record.unlink()
