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
# Columns of that table.
_ID_COLUMN = 1
_CREATOR_COLUMN = 4
# From sys/ipc.h and sys/inotify.h.
_IPC_RMID = 0
_IN_CREATE = 0x100
_WATCHED_SECONDS = 2.0
"""How long after a segment appears we look for it among our processes. After that it is someone else's."""
_LOOKS_FOR_A_NAME = 20
"""How long an announced name is expected. In looks and not in seconds, so that a reaper with no CPU loses none."""

Segment = tuple[str, int]
"""A file's name and inode, or a System V id and the process that made it."""


class Segments:
    """A reaper's record of which shared memory belongs to its launch, so that it can remove that and no other."""

    def __init__(self, processes: Callable[[], list[psutil.Process]], scratch: str | None) -> None:
        self._processes = processes
        self._announcements = Path(scratch, ANNOUNCEMENTS) if scratch else None
        self._read_so_far = 0
        self._announced: dict[str, int] = {}
        """Names that we expect to appear, each with the looks that remain for it."""
        self._appeared = dict.fromkeys([*_files(), *_system_v()], -_WATCHED_SECONDS)
        """When we first saw each segment. Those from before the launch are too old from the start."""
        self._ours: set[Segment] = set()
        libc = ctypes.CDLL(None)
        watch = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self.alarms = [watch] if libc.inotify_add_watch(watch, bytes(FOLDER), _IN_CREATE) >= 0 else []
        """Readable when a file appears. Only a living process can be shown to own one, so there is no time to lose."""

    def attribute(self) -> None:
        """Look for new segments, and note which are ours.

        A segment is ours if it is newer than the launch, and one of our processes announced, made or writes it.
        """
        for alarm in self.alarms:
            with contextlib.suppress(BlockingIOError):
                os.read(alarm, 2**16)
        now = time.monotonic()
        files = self._fresh(_files(), now)
        system_v = self._fresh(_system_v(), now)
        announced = self._expected()  # after the listing, since a name is announced before its file is made
        self._ours |= {(name, inode) for name, inode in files if name in announced}
        if (files | system_v) - self._ours:
            pids = [process.pid for process in self._processes()]
            written = _in_use(pids, writing=True)
            self._ours |= {(name, inode) for name, inode in files if name in written}
            self._ours |= {(number, creator) for number, creator in system_v if creator in pids}

    def remove(self) -> None:
        """Remove our segments, except the files that some process still uses."""
        if not self._ours:
            return
        shared = _in_use(psutil.pids(), writing=False)
        for name, _ in self._ours & _files():
            if name not in shared:
                (FOLDER / name).unlink(missing_ok=True)
        for number, _ in self._ours & _system_v():
            ctypes.CDLL(None).shmctl(int(number), _IPC_RMID, None)  # takes effect once nothing is attached

    def _fresh(self, segments: set[Segment], now: float) -> set[Segment]:
        """Those that appeared lately."""
        for segment in segments:
            self._appeared.setdefault(segment, now)
        return {segment for segment in segments if now - self._appeared[segment] < _WATCHED_SECONDS}

    def _expected(self) -> set[str]:
        """The names that ranks have announced lately. A name lapses, because another program may use it later."""
        self._announced = {name: looks - 1 for name, looks in self._announced.items() if looks}
        if self._announcements:
            with contextlib.suppress(OSError), self._announcements.open("rb") as file:
                file.seek(self._read_so_far)
                *names, _unfinished = file.read().split(b"\0")
                for name in names:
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
    return {(row[_ID_COLUMN], int(row[_CREATOR_COLUMN])) for row in rows}


def _in_use(pids: Iterable[int], writing: bool) -> set[str]:
    """The names of the files in /dev/shm that these processes map or hold open. With `writing`, only to write."""
    paths = []
    for pid in pids:
        with contextlib.suppress(OSError, psutil.Error):
            paths += _mapped_paths(pid, writing)
            paths += [file.path for file in psutil.Process(pid).open_files() if not writing or file.mode != "r"]
    return {path.removeprefix(f"{FOLDER}/") for path in paths if path.startswith(f"{FOLDER}/")}


def _mapped_paths(pid: int, writing: bool) -> list[str]:
    paths = []
    for line in Path(f"/proc/{pid}/maps").read_text(errors="replace").splitlines():
        match line.split(maxsplit=5):
            case [_addresses, permissions, _offset, _device, _inode, path]:
                writes_shared = "w" in permissions and "s" in permissions
                if writes_shared or not writing:
                    paths.append(path)
    return paths


def announce_segments(scratch: Path) -> None:
    """In a rank: from here on, tell the reaper the name of each file in /dev/shm before it is made.

    This covers what Python code opens. A C library's files are left to the reaper's own watch.
    """
    announcements = scratch / ANNOUNCEMENTS
    inside = f"{FOLDER}/"
    shm_open = _posixshmem.shm_open

    def announce(name: str, flags: int) -> None:
        if flags & os.O_CREAT and "/" not in name and not os.path.lexists(inside + name):
            with contextlib.suppress(OSError), announcements.open("ab", buffering=0) as file:
                file.write(os.fsencode(name) + b"\0")

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open":
            return
        file = arguments[0]
        if not isinstance(file, int):
            path = os.fsdecode(file)
            if path.startswith(inside):
                announce(path.removeprefix(inside), flags=arguments[2])

    def announced_shm_open(path: str, flags: int, mode: int = 0o777) -> int:
        announce(path.lstrip("/"), flags)
        return int(shm_open(path, flags, mode))

    sys.addaudithook(audit)
    _posixshmem.shm_open = announced_shm_open  # what multiprocessing calls; it raises no audit event
