"""A launched command and everything that it started."""

import contextlib
import os
import subprocess
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

MARKER = "ENGINEGATE_LAUNCH"
GRACE_SECONDS = 3.0


class ProcessTree:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        self._marker = uuid.uuid4().hex
        with log.open("ab") as output:
            self.root = subprocess.Popen(
                command,
                env={**environment, MARKER: self._marker},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def members(self) -> list[psutil.Process]:
        """Ranks leave mpirun's process group and orphans leave its tree, but all inherit the marker."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.uids().real == os.getuid() and process.environ().get(MARKER) == self._marker:
                    found.append(process)
        return found

    def end(self, patience: float = 0) -> None:
        """Wait `patience` seconds for a clean exit, then TERM, then KILL."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.root.wait(patience)
        for stop in (psutil.Process.terminate, psutil.Process.kill):
            members = self.members()
            for process in members:
                with contextlib.suppress(psutil.Error):
                    stop(process)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.root.wait(GRACE_SECONDS)
            psutil.wait_procs(self.members(), timeout=GRACE_SECONDS)


def tail(log: Path, lines: int = 25) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - 16_000))
            return "\n".join(file.read().decode(errors="replace").splitlines()[-lines:])
    except OSError:
        return ""
