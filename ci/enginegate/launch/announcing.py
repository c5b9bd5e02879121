"""A rank names each file in /dev/shm before it makes it, so its keeper knows the file even if the rank dies at once."""

import _posixshmem
import contextlib
import os
import sys
from pathlib import Path
from typing import Any

from enginegate.launch.segments import ANNOUNCEMENTS, FOLDER


def announce_segments(scratch: Path) -> None:
    """Covers what Python code opens. A C library's files are left to the keeper's own watch."""
    announcements, inside, shm_open = scratch / ANNOUNCEMENTS, f"{FOLDER}/", _posixshmem.shm_open

    def announce(name: str, flags: int) -> None:
        if flags & os.O_CREAT and "/" not in name and not os.path.lexists(inside + name):
            with contextlib.suppress(OSError), announcements.open("ab", buffering=0) as file:
                file.write(os.fsencode(name) + b"\0")

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            path = os.fsdecode(arguments[0])
            if path.startswith(inside):
                announce(path.removeprefix(inside), arguments[2])

    def announced_shm_open(path: str, flags: int, mode: int = 0o777) -> int:
        announce(path.lstrip("/"), flags)
        return int(shm_open(path, flags, mode))

    sys.addaudithook(audit)
    _posixshmem.shm_open = announced_shm_open  # what multiprocessing calls; it raises no audit event
