"""A program that waits beside a run. If the run is killed, it writes the report and ends what the tests started."""

import contextlib
import os
import subprocess
import sys
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from enginegate.launch.process.ending import end_all
from enginegate.launch.process.parent import die_with_parent, wait_for_hangup
from enginegate.launch.process.tree import RUN_MARKER, leaked_processes, start_module

_MAIN_THREAD = threading.main_thread().ident


@contextlib.contextmanager
def start_watchdog(out: Path, lock: int) -> Iterator[Callable[[], list[psutil.Process]]]:
    """Keep a watchdog beside the block. It acts if this process dies or the block raises.

    Yields a function that finds the processes started since. `lock` is held until the report is written.
    """
    mark = uuid.uuid4().hex
    outer_mark = os.environ.get(RUN_MARKER)
    silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}  # or a caller's pipe would stay open
    with start_module(__name__, str(out.absolute()), mark, locks=[lock], **silent) as watchdog:
        os.environ[RUN_MARKER] = mark
        earlier_children = set(psutil.Process().children())

        def find_leaked_processes() -> list[psutil.Process]:
            new_children = [child for child in psutil.Process().children() if child not in earlier_children]
            return leaked_processes(mark, new_children)

        try:
            yield find_leaked_processes
        finally:
            del os.environ[RUN_MARKER]
            if outer_mark:
                os.environ[RUN_MARKER] = outer_mark
        watchdog.kill()


def _tie_fork_to_run() -> None:
    """Have the kernel end a fork when the run dies.

    A fork that runs no new program shows the environment from before the mark, so the watchdog cannot find it.
    """
    # The signal comes when the forking thread ends, so only the main thread's forks can have it.
    if os.environ.get(RUN_MARKER) and threading.get_ident() == _MAIN_THREAD:
        die_with_parent()


os.register_at_fork(after_in_child=_tie_fork_to_run)


def write_report_after_kill(out: Path, mark: str) -> None:
    """Write the report from the journal, unless the run got that far, and end what its tests started."""
    # Imported late, so that a run that ends well pays next to nothing.
    from enginegate.report.files import write_report
    from enginegate.report.journal import KILLED, read_journal
    from enginegate.report.redact import redact_logs
    from enginegate.report.stale import JOURNAL

    try:
        state = read_journal(out / JOURNAL)
        if not state.ended:
            write_report(state.results(KILLED), out, state.runs)
    finally:
        end_all(leaked_processes(mark))
        redact_logs(out)


if __name__ == "__main__":
    wait_for_hangup(sys.stdin.fileno())
    write_report_after_kill(Path(sys.argv[1]), sys.argv[2])
