"""Builds each artifact once, and publishes it whole or not at all."""

import hashlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from enginegate.errors import SetupError

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Artifact:
    path: Path
    key: str
    built: bool
    """False when it was already in the store."""


def key_of(inputs: object) -> str:
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:32]


class Store:
    def __init__(self, root: Path | None = None) -> None:
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.root = (root or Path(os.environ.get("ENGINEGATE_CACHE") or cache_home / "enginegate")).expanduser()
        self.root = self.root.absolute()

    def folder(self, kind: str) -> Path:
        folder = self.root / f"v{FORMAT_VERSION}" / kind
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SetupError(
                f"cannot use the store at {self.root} ({error.strerror}). Set ENGINEGATE_CACHE to a writable folder."
            ) from None
        return folder

    def get(self, kind: str, inputs: Mapping[str, object], build: Callable[[Path], object]) -> Artifact:
        """The artifact made from `inputs`. On a miss, `build` fills the empty folder that it is given."""
        key = key_of(inputs)
        entry = self.folder(kind) / key
        with FileLock(entry.with_suffix(".lock")):
            if _intact(entry):
                return Artifact(entry / "files", key, built=False)
            if entry.exists():
                log.warning("the stored %s %s is damaged; building it again", kind, key)
                shutil.rmtree(entry)
            # The lock is ours, so anything staged here was left by a run that died.
            staging = entry.with_suffix(".partial")
            shutil.rmtree(staging, ignore_errors=True)
            try:
                (staging / "files").mkdir(parents=True)
                build(staging / "files")
                manifest = {"version": FORMAT_VERSION, "inputs": inputs, "files": _sizes(staging / "files")}
                (staging / MANIFEST).write_text(json.dumps(manifest, indent=1, sort_keys=True))
                staging.rename(entry)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
        return Artifact(entry / "files", key, built=True)

    def digest(self, files: Iterable[Path]) -> str:
        """A hash of the files' names and content, wherever they lie."""
        return key_of(sorted((file.name, self._digest(file)) for file in files))

    def _digest(self, file: Path) -> str:
        # Weights are large, so their hashes are remembered. No program can set ctime back, unlike mtime.
        stat = file.stat()
        identity = [str(file.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        memo = self.folder("digests") / key_of(identity) if stat.st_size > 2**24 else None
        if memo and memo.exists() and len(known := memo.read_text()) == 64:
            return known
        digest = hashlib.sha256()
        with file.open("rb") as stream:
            while block := stream.read(2**22):
                digest.update(block)
        if memo:
            with tempfile.NamedTemporaryFile("w", dir=memo.parent, delete=False) as scratch:
                scratch.write(digest.hexdigest())
            Path(scratch.name).chmod(0o644)
            Path(scratch.name).replace(memo)
        return digest.hexdigest()


def _sizes(folder: Path) -> dict[str, int]:
    return {str(file.relative_to(folder)): file.stat().st_size for file in folder.rglob("*") if file.is_file()}


def _intact(entry: Path) -> bool:
    try:
        return bool(json.loads((entry / MANIFEST).read_text())["files"] == _sizes(entry / "files"))
    except (OSError, ValueError, KeyError, TypeError):
        return False
