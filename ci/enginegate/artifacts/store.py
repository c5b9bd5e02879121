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

from enginegate.artifacts.digests import KEY_LENGTH, Digests, differences, key_of
from enginegate.artifacts.entry import FORMAT_VERSION, STAGING_SUFFIX, Entry
from enginegate.artifacts.passes import StoredPasses
from enginegate.errors import SetupError

_FLOCK = struct.Struct("hhqqi4x")
"""Linux's `struct flock`: the lock's type, whence, start, length and pid."""
_OFFSET_DIGITS = 15
"""So many hexadecimal digits of a hash always fit a signed 64-bit file offset."""
_NO_ROOM = tuple(os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
_FULL_BELOW = 2**16
"""A disk with fewer free bytes than this counts as full."""
_CHANGES_SHOWN = 4


@dataclass(frozen=True)
class Artifact:
    """What the store hands out: the folder with the files that were asked for."""

    path: Path
    key: str
    built: bool
    """False when it was already in the store."""


class Locks:
    """Named locks between processes, each on its own byte of one file. Those taken are held until this is closed."""

    def __init__(self, file: Path) -> None:
        self._descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
        self.close = weakref.finalize(self, os.close, self._descriptor)

    def __enter__(self) -> "Locks":
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def take(self, name: str, *, shared: bool = False, wait: bool = False) -> bool:
        """Take a lock. Returns False if someone else holds it."""
        offset = int(key_of(name)[:_OFFSET_DIGITS], 16)
        kind = fcntl.F_RDLCK if shared else fcntl.F_WRLCK
        command = fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK
        try:
            fcntl.fcntl(self._descriptor, command, _FLOCK.pack(kind, os.SEEK_SET, offset, 1, 0))
        except OSError as error:
            if wait or error.errno not in (errno.EAGAIN, errno.EACCES):
                raise
            return False
        return True


def _to_stderr(message: str) -> None:
    print(message, file=sys.stderr)


class Store:
    """The cache of built artifacts, which concurrent runs share. docs/store.md describes its layout and its faults.

    Each entry has two locks. One run holds `build` while it checks or builds the entry, and every run that has been
    handed the entry shares `use`, which keeps it from being evicted.
    """

    def __init__(self, root: Path | None = None, notify: Callable[[str], None] = _to_stderr) -> None:
        """`notify` is told of each miss and its cause, of damage, and of waits for another run."""
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        root = root or Path(os.environ.get("ENGINEGATE_CACHE") or cache_home / "enginegate")
        self.root = root.expanduser().absolute()
        self.notify = notify
        self._base = self.root / f"v{FORMAT_VERSION}"
        self.digests = Digests(self._base / "digests")
        self.verdicts = StoredPasses(self._base / "verdicts")
        self._use_locks: Locks | None = None

    def close(self) -> None:
        """Let everything that `get` has handed out be evicted."""
        if self._use_locks:
            self._use_locks.close()
        self._use_locks = None

    def folder(self, kind: str) -> Path:
        """The folder of all entries of one kind, created if need be."""
        with self.explaining():
            (self._base / kind).mkdir(parents=True, exist_ok=True)
        return self._base / kind

    def get(
        self,
        kind: str,
        inputs: Mapping[str, object],
        build: Callable[[Path], object],
        label: str = "",
        lineage: str = "",
    ) -> Artifact:
        """The artifact made from `inputs`. On a miss, `build` fills the empty folder that it is given.

        The label says to people what the artifact is of. The lineage tells that from other things with the same label,
        and chooses the entries against which a miss is explained. Neither is part of the key.
        """
        lineage = lineage or label
        entry = Entry(self.folder(kind) / key_of(inputs))
        title = f"{entry.short_name} for {label}" if label else entry.short_name
        with self._locks() as locks:
            with self.explaining():
                if not locks.take(f"build {entry.name}"):
                    self.notify(f"store: waiting for another run, which is building or checking {title}")
                    locks.take(f"build {entry.name}", wait=True)
                cause = None
                if not entry.folder.exists():
                    cause = self._explain_miss(kind, inputs, label, lineage)
                elif damage := entry.damage(self.digests):
                    cause = f"the stored one is damaged: {damage}"
                    entry.remove()
            if cause:
                self.notify(f"store: building {title}: {cause}")
                self.sweep(held=entry)
                self._build(entry, inputs, build, label, lineage)
            if self._use_locks is None:
                self._use_locks = self._locks()
            self._use_locks.take(f"use {entry.name}", shared=True, wait=True)
            entry.mark_used()
        return Artifact(entry.files, entry.key, built=cause is not None)

    def digest(self, files: Iterable[Path]) -> str:
        """A hash of the files' names and content, wherever they lie."""
        return key_of(sorted((file.name, digest) for file, digest in self.digests.of_all(files).items()))

    def entries(self, kind: str = "*") -> list[Entry]:
        """The published entries, with the least recently used first."""
        any_key = "[0-9a-f]" * KEY_LENGTH
        folders = self._base.glob(f"{kind}/{any_key}")
        return sorted((Entry(folder) for folder in folders if folder.is_dir()), key=Entry.last_used)

    @contextlib.contextmanager
    def claim(self, entry: Entry, unused: bool = False) -> Iterator[bool]:
        """Keep builders away from an entry, and with `unused` everyone. Yields False if they are there already."""
        with self._locks() as locks:
            claimed = locks.take(f"build {entry.name}")
            if claimed and unused:
                claimed = locks.take(f"use {entry.name}")
            yield claimed

    def sweep(self, held: Entry | None = None) -> int:
        """Remove what killed builds left, and return its size. The caller has the build lock of `held`."""
        freed = 0
        leftovers = [Entry(folder) for folder in self._base.glob(f"*/*{STAGING_SUFFIX}")]
        for left in leftovers:
            with self.claim(left) as abandoned:
                if abandoned or (held and left.name == held.name):
                    freed += left.size()
                    shutil.rmtree(left.folder, ignore_errors=True)
        return freed

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Turn an OSError in the block into a SetupError that names the store and the fix."""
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

    def _build(
        self, entry: Entry, inputs: Mapping[str, object], build: Callable[[Path], object], label: str, lineage: str
    ) -> None:
        staging = entry.staging()
        try:
            with self.explaining():
                staging.files.mkdir(parents=True)
            try:
                build(staging.files)
            except Exception as error:
                # A worker's error arrives as text, and some writers give no cause. Neither is the engine's fault.
                stated = next((text for text in _NO_ROOM if text in str(error)), None)
                if cause := stated or self._full():
                    raise self._no_room(f"build {entry.short_name}", cause) from None
                raise
            if cause := self._full():  # a writer that ignores errors has left a short file
                raise self._no_room(f"build {entry.short_name}", cause)
            with self.explaining():
                staging.seal(label, lineage, inputs, self.digests)
                staging.folder.rename(entry.folder)
        finally:
            shutil.rmtree(staging.folder, ignore_errors=True)

    def _full(self) -> str | None:
        """The system's words for a full disk, if the store's disk is full."""
        with contextlib.suppress(OSError):
            disk = os.statvfs(self.root)
            is_root = os.geteuid() == 0
            free_blocks = disk.f_bfree if is_root else disk.f_bavail  # root may also use the reserved blocks
            # Some network file systems report no size at all.
            if disk.f_blocks and free_blocks * disk.f_frsize < _FULL_BELOW:
                return os.strerror(errno.ENOSPC)
        return None

    def _no_room(self, action: str, cause: str) -> SetupError:
        existing = next(folder for folder in (self.root, *self.root.parents) if folder.exists())
        return SetupError(
            f"no room to {action} ({cause}); {self.root} had {decimal(shutil.disk_usage(existing).free)} free. "
            "Nothing was stored. Run `enginegate cache prune --max-size SIZE`, or move ENGINEGATE_CACHE elsewhere."
        )

    def _explain_miss(self, kind: str, inputs: Mapping[str, object], label: str, lineage: str) -> str:
        """Say how `inputs` differ from those of the nearest entry of the same lineage.

        That is the one with the fewest changes, and then the one last used. Another model's would explain nothing.
        """
        stored = [(entry, manifest) for entry in reversed(self.entries(kind)) if (manifest := entry.manifest())]
        if not stored:
            return "the first of its kind"
        related = [(differences(old.inputs, inputs), entry) for entry, old in stored if old.lineage == lineage]
        if not related:
            if any(old.lineage is None and old.label == label for _, old in stored):
                return "what is stored under this name is from an earlier release of enginegate"
            return "the first for this model"
        changes, nearest = min(related, key=lambda candidate: len(candidate[0]))
        shown = "; ".join(changes[:_CHANGES_SHOWN])
        if len(changes) > _CHANGES_SHOWN:
            shown += f"; and {len(changes) - _CHANGES_SHOWN} more"
        return f"{shown} (against {nearest.short_key})"
