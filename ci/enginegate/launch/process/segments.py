"""Finds the shared memory that a launch makes, because a killed process never removes its own.

A rank names each file in /dev/shm before it makes it, so its reaper knows the file even if the rank dies at once.
"""

import _posixshmem
import contextlib
import ctypes
import os
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import psutil

FOLDER = Path("/dev/shm")
ANNOUNCEMENTS = "segments"
"""The file in a launch's scratch folder to which ranks add each name that they are about to make."""
_SYSTEM_V = Path("/proc/sysvipc/shm")
_IPC_RMID, _IN_CREATE = 0, 0x100
_WATCHED_SECONDS = 2.0
"""How long after a segment appears we look for it among our processes. After that it is someone else's."""
_LOOKS_FOR_A_NAME = 20
"""Counted in looks and not in seconds, so that a keeper that gets no CPU loses none."""

Segment = tuple[str, int]
"""A file's name and inode, or a System V id and the process that made it."""


class Segments:
    def __init__(self, processes: Callable[[], list[psutil.Process]], scratch: str | None) -> None:
        self._processes = processes
        self._announcements, self._read_so_far = scratch and Path(scratch, ANNOUNCEMENTS), 0
        self._announced: dict[str, int] = {}
        """Names that we expect to appear, each with the looks that remain for it."""
        self._appeared = dict.fromkeys([*_files(), *_system_v()], -_WATCHED_SECONDS)
        self._ours: set[Segment] = set()
        libc = ctypes.CDLL(None)
        watch = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self.alarms = [watch] if libc.inotify_add_watch(watch, bytes(FOLDER), _IN_CREATE) >= 0 else []
        """Readable when a file appears. Only a living process can be shown to own one, so there is no time to lose."""

    def attribute(self) -> None:
        """A segment is ours if it is newer than the launch, and one of our processes announced, made or writes it."""
        for alarm in self.alarms:
            with contextlib.suppress(BlockingIOError):
                os.read(alarm, 2**16)
        now, files, system_v = time.monotonic(), _files(), _system_v()
        fresh = {
            found for found in [*files, *system_v] if now - self._appeared.setdefault(found, now) < _WATCHED_SECONDS
        }
        announced = self._expected()  # after the listing, since a name is announced before its file is made
        self._ours |= {found for found in fresh & files if found[0] in announced}
        if fresh - self._ours:
            pids = [process.pid for process in self._processes()]
            written = _in_use(pids, writing=True)
            self._ours |= {found for found in fresh if (found[0] in written if found in files else found[1] in pids)}

    def remove(self) -> None:
        if not self._ours:
            return
        shared = _in_use(psutil.pids(), writing=False)
        for name, _ in self._ours & _files():
            if name not in shared:
                (FOLDER / name).unlink(missing_ok=True)
        for number, _ in self._ours & _system_v():
            ctypes.CDLL(None).shmctl(int(number), _IPC_RMID, None)  # takes effect once nothing is attached

    def _expected(self) -> set[str]:
        """A name lapses, because another program may use it later."""
        self._announced = {name: looks - 1 for name, looks in self._announced.items() if looks}
        if self._announcements:
            with contextlib.suppress(OSError), self._announcements.open("rb") as file:
                file.seek(self._read_so_far)
                for name in file.read().split(b"\0")[:-1]:
                    self._announced[os.fsdecode(name)] = _LOOKS_FOR_A_NAME
                    self._read_so_far += len(name) + 1
        return set(self._announced)


def _files() -> set[Segment]:
    try:
        with os.scandir(FOLDER) as entries:
            return {(entry.name, entry.inode()) for entry in entries if entry.is_file(follow_symlinks=False)}
    except OSError:
        return set()


def _system_v() -> set[Segment]:
    try:
        rows = [line.split() for line in _SYSTEM_V.read_text().splitlines()[1:]]
    except OSError:
        return set()
    return {(row[1], int(row[4])) for row in rows}


def _in_use(pids: Iterable[int], writing: bool) -> set[str]:
    paths = []
    for pid in pids:
        with contextlib.suppress(OSError, psutil.Error):
            for line in Path(f"/proc/{pid}/maps").read_text(errors="replace").splitlines():
                fields = line.split(maxsplit=5)
                if len(fields) == 6 and (not writing or fields[1][1::2] == "ws"):
                    paths.append(fields[5])
            paths += [file.path for file in psutil.Process(pid).open_files() if not writing or file.mode != "r"]
    return {path.removeprefix(f"{FOLDER}/") for path in paths if path.startswith(f"{FOLDER}/")}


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
