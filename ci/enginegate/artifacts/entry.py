"""One artifact on disk: its files, and the manifest that says what made them and what they hold."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from enginegate.artifacts.digests import Digests

FORMAT_VERSION = 1
STAGING_SUFFIX = ".partial"
_SHORT_KEY_LENGTH = 8


class Manifest(BaseModel, frozen=True):
    """An entry's manifest.json: the inputs behind its key, and its files as they were built."""

    version: int
    label: str
    inputs: dict[str, Any]
    files: dict[str, tuple[int, str]]
    """The size and SHA-256 of each."""
    lineage: str | None = None
    """Entries with the same lineage are builds of one thing, at different times or with different settings.

    Those of release 3931daf have none.
    """


@dataclass(frozen=True)
class Entry:
    """One artifact's folder in the store, which need not exist yet."""

    folder: Path
    """`KIND/KEY`, or `KIND/KEY.RANDOM.partial` while it is being built or removed."""

    @property
    def name(self) -> str:
        return f"{self.folder.parent.name}/{self.key}"

    @property
    def key(self) -> str:
        return self.folder.name.partition(".")[0]

    @property
    def short_key(self) -> str:
        return self.key[:_SHORT_KEY_LENGTH]

    @property
    def short_name(self) -> str:
        """The name as messages show it."""
        return f"{self.folder.parent.name}/{self.short_key}"

    @property
    def files(self) -> Path:
        return self.folder / "files"

    @property
    def _manifest(self) -> Path:
        return self.folder / "manifest.json"

    def staging(self) -> "Entry":
        """An unpublished entry with the same key.

        It has a new name each time, because a killed run's worker may still be writing under the last one.
        """
        return Entry(self.folder.with_name(f"{self.key}.{uuid.uuid4().hex[:12]}{STAGING_SUFFIX}"))

    def manifest(self) -> Manifest | None:
        try:
            return Manifest.model_validate_json(self._manifest.read_bytes())
        except (OSError, ValueError):
            return None

    def seal(self, label: str, lineage: str, inputs: Mapping[str, object], digests: Digests) -> None:
        """Write the manifest of the files as they are."""
        sizes = _sizes(self.files)
        hashes = digests.of_all(self.files / name for name in sizes)
        files = {name: (size, hashes[self.files / name]) for name, size in sizes.items()}
        manifest = Manifest(version=FORMAT_VERSION, label=label, inputs=dict(inputs), files=files, lineage=lineage)
        self._manifest.write_text(manifest.model_dump_json(indent=1), encoding="utf-8")

    def damage(self, digests: Digests, reread: bool = False) -> str | None:
        """The first way in which the files differ from what was built."""
        manifest = self.manifest()
        if manifest is None:
            return "its manifest is missing or unreadable"
        try:
            sizes = _sizes(self.files)
            if extra := sizes.keys() - manifest.files.keys():
                return f"{min(extra)} was added"
            for name, (size, digest) in manifest.files.items():
                if name not in sizes:
                    return f"{name} is missing"
                if sizes[name] != size:
                    return f"{name} has {sizes[name]} bytes, not {size}"
                if digests.of(self.files / name, reread) != digest:
                    return f"the content of {name} has changed"
        except OSError as error:
            return f"a file cannot be read ({error.strerror})"
        return None

    def size(self) -> int:
        total = 0
        for parent, _, names in os.walk(self.folder):
            for name in names:
                with contextlib.suppress(OSError):
                    total += Path(parent, name).lstat().st_size
        return total

    def last_used(self) -> float:
        try:
            return self._manifest.stat().st_mtime
        except OSError:
            return 0.0

    def mark_used(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._manifest)

    def remove(self) -> None:
        """Delete the entry. It is unpublished first, so that a kill halfway leaves no half of an entry."""
        unpublished = self.folder.rename(self.staging().folder)
        shutil.rmtree(unpublished, ignore_errors=True)


def _sizes(folder: Path) -> dict[str, int]:
    return {str(file.relative_to(folder)): file.stat().st_size for file in sorted(folder.rglob("*")) if file.is_file()}
