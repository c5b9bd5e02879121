"""Locks that die with their process, on single bytes of one empty file.

A run may hold thousands, so a file for each would exhaust its descriptors. These take no room on a full disk, and
leave nothing to clean up. They are Linux's open-file-description locks: two openings conflict even in one process.
"""

import errno
import fcntl
import os
import struct
import weakref
from pathlib import Path
from typing import Any

from enginegate.store.keys import key_of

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
