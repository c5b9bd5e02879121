"""A program that waits beside a run. If the run is killed, it writes the report and ends what the tests started."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from enginegate.launch.process.tree import RUN_MARKER, end_all, start_module, strays

_LIBC, _MAIN_THREAD = ctypes.CDLL(None), threading.main_thread().ident
_PR_SET_PDEATHSIG = 1


@contextlib.contextmanager
def start_watchdog(out: Path, lock: int) -> Iterator[Callable[[], list[psutil.Process]]]:
    """Yields a function that finds the processes started since. `lock` is held until the report is written."""
    mark, outer = uuid.uuid4().hex, os.environ.get(RUN_MARKER)
    silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}  # or a caller's pipe would stay open
    with start_module(__name__, str(out.absolute()), mark, locks=[lock], **silent) as undertaker:
        os.environ[RUN_MARKER] = mark
        earlier = set(psutil.Process().children())
        try:
            yield lambda: strays(mark, [child for child in psutil.Process().children() if child not in earlier])
        finally:
            del os.environ[RUN_MARKER]
            os.environ.update({RUN_MARKER: outer} if outer else {})
        undertaker.kill()


def _bind_fork() -> None:
    """A fork that runs no new program shows the environment from before the mark, so the kernel has to end it."""
    # The signal comes when the forking thread ends, so only the main thread's forks can have it.
    if os.environ.get(RUN_MARKER) and threading.get_ident() == _MAIN_THREAD:
        _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


os.register_at_fork(after_in_child=_bind_fork)


def write_report_after_kill(out: Path, mark: str) -> None:
    # Imported late, so that a run that ends well pays next to nothing.
    from enginegate.report.files import write_report
    from enginegate.report.journal import KILLED, read_journal
    from enginegate.report.redact import redact_logs
    from enginegate.report.stale import JOURNAL

    try:
        if not (ledger := read_journal(out / JOURNAL)).ended:
            write_report(ledger.results(KILLED), out, ledger.runs)
    finally:
        end_all(strays(mark))
        redact_logs(out)


if __name__ == "__main__":
    sys.stdin.read()
    write_report_after_kill(Path(sys.argv[1]), sys.argv[2])
