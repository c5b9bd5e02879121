"""GPU leases: a lock file for each GPU or MIG slice, which all runs on a host share. A lock dies with its holders."""

import contextlib
import fcntl
import os
import re
from collections.abc import Iterable
from pathlib import Path

from enginegate.errors import SetupError
from enginegate.launch.process.tree import HELD_LOCKS

FOLDER_VARIABLE = "ENGINEGATE_LEASES"
# Not TMPDIR, which CI systems set for each job.
_DEFAULT_FOLDER = "/tmp/enginegate-leases"
FOLDER_MODE = 0o1777
"""Like /tmp: every user can add a lock file, and remove only their own."""
_FILE_MODE = 0o666
"""NFS gives an exclusive lock only on a file that is open for writing."""


class Leases:
    """The leases that one process holds, each on a GPU's UUID."""

    def __init__(self) -> None:
        self.folder = Path(os.environ.get(FOLDER_VARIABLE) or _DEFAULT_FOLDER)
        self._locks: dict[str, int] = {}

    @property
    def held(self) -> list[str]:
        """UUIDs, oldest lease first."""
        return list(self._locks)

    def take_free(self, uuids: Iterable[str]) -> None:
        """Lease each of these that nobody holds, without waiting for the others."""
        for uuid in uuids:
            if uuid in self._locks:
                continue
            lock = self._open(uuid)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(lock)
            except OSError as error:
                os.close(lock)
                raise self._cannot_lease(uuid, error) from None
            else:
                self._locks[uuid] = lock
                HELD_LOCKS.add(lock)

    def keep_only(self, uuids: Iterable[str]) -> None:
        """Give up every other lease."""
        for uuid in self._locks.keys() - set(uuids):
            lock = self._locks.pop(uuid)
            HELD_LOCKS.discard(lock)
            fcntl.flock(lock, fcntl.LOCK_UN)
            os.close(lock)

    def _path(self, uuid: str) -> Path:
        return self.folder / (re.sub(r"[^\w-]", "_", uuid) + ".lock")

    def _open(self, uuid: str) -> int:
        path = self._path(uuid)
        try:
            with contextlib.suppress(FileExistsError):
                self.folder.mkdir(parents=True)
                self.folder.chmod(FOLDER_MODE)
            # Other users must be able to open it, and the kernel refuses O_CREAT on their files in such a folder.
            with contextlib.suppress(FileExistsError):
                path.touch(exist_ok=False)
                path.chmod(_FILE_MODE)
            # A file that another user made with the first release is read-only, which does on a local disk.
            access = os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY
            return os.open(path, access | os.O_NOFOLLOW)
        except OSError as error:
            raise self._cannot_lease(uuid, error) from None

    def _cannot_lease(self, uuid: str, error: OSError) -> SetupError:
        return SetupError(
            f"cannot lease a GPU through {self._path(uuid)} ({error.strerror}). "
            f"Set {FOLDER_VARIABLE} to a local folder that every run on this host can write to."
        )
