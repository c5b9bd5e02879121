"""The store: builds each artifact once, under the hash of what made it, and publishes it whole or not at all."""

import contextlib
import errno
import fcntl
import os
import shutil
import struct
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from enginegate.artifacts.digests import Digests, differences, key_of
from enginegate.artifacts.entry import FORMAT_VERSION, STAGING_SUFFIX, Entry
from enginegate.artifacts.passes import StoredPasses
from enginegate.errors import SetupError

_FLOCK = struct.Struct("hhqqi4x")


class Locks:
    """Whatever is taken through one of these is held until it is closed."""

    def __init__(self, file: Path) -> None:
        self._descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
        self.close = weakref.finalize(self, os.close, self._descriptor)

    def __enter__(self) -> "Locks":
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def take(self, name: str, *, shared: bool = False, wait: bool = False) -> bool:
        """False if someone else holds it."""
        byte = int(key_of(name)[:15], 16)
        request = _FLOCK.pack(fcntl.F_RDLCK if shared else fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0)
        try:
            fcntl.fcntl(self._descriptor, fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK, request)
        except OSError as error:
            if wait or error.errno not in (errno.EAGAIN, errno.EACCES):
                raise
            return False
        return True


_NO_ROOM = tuple(os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
_FULL_BELOW = 2**16
_CHANGES_SHOWN = 4


@dataclass(frozen=True)
class Artifact:
    path: Path
    key: str
    built: bool
    """False when it was already in the store."""


def _to_stderr(message: str) -> None:
    print(message, file=sys.stderr)


class Store:
    def __init__(self, root: Path | None = None, notify: Callable[[str], None] = _to_stderr) -> None:
        """`notify` is told of each miss and its cause, of damage, and of waits for another run."""
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.root = (root or Path(os.environ.get("ENGINEGATE_CACHE") or cache_home / "enginegate")).expanduser()
        self.root = self.root.absolute()
        self.notify = notify
        self._base = self.root / f"v{FORMAT_VERSION}"
        self.digests = Digests(self._base / "digests")
        self.verdicts = StoredPasses(self._base / "verdicts")
        self._used: Locks | None = None

    def close(self) -> None:
        """Let everything that `get` has handed out be evicted."""
        if self._used:
            self._used.close()
        self._used = None

    def folder(self, kind: str) -> Path:
        with self.explaining():
            (self._base / kind).mkdir(parents=True, exist_ok=True)
        return self._base / kind

    def get(
        self, kind: str, inputs: Mapping[str, object], build: Callable[[Path], object], label: str = ""
    ) -> Artifact:
        """The artifact made from `inputs`. On a miss, `build` fills the empty folder that it is given.

        The label says to people what the artifact is of, and is no part of the key.
        """
        entry = Entry(self.folder(kind) / key_of(inputs))
        title = entry.short_name + (f" for {label}" if label else "")
        with self._locks() as locks:
            with self.explaining():
                if not locks.take(f"build {entry.name}"):
                    self.notify(f"store: waiting for another run, which is building or checking {title}")
                    locks.take(f"build {entry.name}", wait=True)
                if not entry.folder.exists():
                    cause: str | None = self._explain_miss(kind, inputs, label)
                elif damage := entry.damage(self.digests):
                    cause = f"the stored one is damaged: {damage}"
                    entry.remove()
                else:
                    cause = None
            if cause:
                self.notify(f"store: building {title}: {cause}")
                self.sweep(held=entry)
                self._build(entry, inputs, build, label)
            self._used = self._used or self._locks()
            self._used.take(f"use {entry.name}", shared=True, wait=True)
            entry.mark_used()
        return Artifact(entry.files, entry.key, built=cause is not None)

    def digest(self, files: Iterable[Path]) -> str:
        """A hash of the files' names and content, wherever they lie."""
        return key_of(sorted((file.name, digest) for file, digest in self.digests.of_all(files).items()))

    def entries(self, kind: str = "*") -> list[Entry]:
        """The least recently used first."""
        folders = self._base.glob(f"{kind}/{'[0-9a-f]' * 32}")
        return sorted((Entry(folder) for folder in folders if folder.is_dir()), key=Entry.last_used)

    @contextlib.contextmanager
    def claim(self, entry: Entry, unused: bool = False) -> Iterator[bool]:
        """Keep builders away from an entry, and with `unused` everyone. Yields False if they are there already."""
        with self._locks() as locks:
            yield locks.take(f"build {entry.name}") and (not unused or locks.take(f"use {entry.name}"))

    def sweep(self, held: Entry | None = None) -> int:
        """Remove what killed builds left, and return its size. The caller has the build lock of `held`."""
        freed = 0
        for left in map(Entry, list(self._base.glob(f"*/*{STAGING_SUFFIX}"))):
            with self.claim(left) as abandoned:
                if abandoned or (held and left.name == held.name):
                    freed += left.size()
                    shutil.rmtree(left.folder, ignore_errors=True)
        return freed

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.strerror in _NO_ROOM:
                raise self._no_room("use the store", error.strerror) from None
            raise SetupError(
                f"cannot use the store at {self.root} ({error.strerror}). Set ENGINEGATE_CACHE to a writable folder."
            ) from None

    def _locks(self) -> Locks:
        with self.explaining():
            return Locks(self._base / "locks")

    def _build(self, entry: Entry, inputs: Mapping[str, object], build: Callable[[Path], object], label: str) -> None:
        staging = entry.staging()
        try:
            with self.explaining():
                staging.files.mkdir(parents=True)
            try:
                build(staging.files)
            except Exception as error:
                # A worker's error arrives as text, and some writers give no cause. Neither is the engine's fault.
                if cause := next((text for text in _NO_ROOM if text in str(error)), self._full()):
                    raise self._no_room(f"build {entry.short_name}", cause) from None
                raise
            if cause := self._full():  # a writer that ignores errors has left a short file
                raise self._no_room(f"build {entry.short_name}", cause)
            with self.explaining():
                staging.seal(label, inputs, self.digests)
                staging.folder.rename(entry.folder)
        finally:
            shutil.rmtree(staging.folder, ignore_errors=True)

    def _full(self) -> str | None:
        with contextlib.suppress(OSError):
            disk = os.statvfs(self.root)
            # Some network file systems report no size at all.
            if disk.f_blocks and (disk.f_bavail if os.geteuid() else disk.f_bfree) * disk.f_frsize < _FULL_BELOW:
                return os.strerror(errno.ENOSPC)
        return None

    def _no_room(self, action: str, cause: str) -> SetupError:
        existing = next(folder for folder in (self.root, *self.root.parents) if folder.exists())
        return SetupError(
            f"no room to {action} ({cause}); {self.root} had {decimal(shutil.disk_usage(existing).free)} free. "
            "Nothing was stored. Run `enginegate cache prune --max-size SIZE`, or move ENGINEGATE_CACHE elsewhere."
        )

    def _explain_miss(self, kind: str, inputs: Mapping[str, object], label: str) -> str:
        known = [
            (manifest.label != label, differences(manifest.inputs, inputs), entry)
            for entry in reversed(self.entries(kind))
            if (manifest := entry.manifest())
        ]
        if not known:
            return "the first of its kind"
        _, changes, nearest = min(known, key=lambda row: (row[0], len(row[1])))
        more = f"; and {len(changes) - _CHANGES_SHOWN} more" * (len(changes) > _CHANGES_SHOWN)
        return f"{'; '.join(changes[:_CHANGES_SHOWN])}{more} (against {nearest.key[:8]})"
