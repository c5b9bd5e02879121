"""Keeps an earlier run's report from standing in for a run that could not start."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

FILES = ("junit.xml", "summary.json", "summary.md", "index.html")
JOURNAL = "journal.jsonl"


@contextlib.contextmanager
def never_stale(out: Path) -> Iterator[None]:
    """Rename the old report if the block fails without writing a new one. A typo should not destroy it."""
    before = _identity(out)
    try:
        yield
    except BaseException:
        if before and _identity(out) == before:
            _rename_report(out)
        raise


def _rename_report(out: Path) -> None:
    with contextlib.suppress(OSError), (out / JOURNAL).open("a") as journal:
        fcntl.flock(journal, fcntl.LOCK_EX | fcntl.LOCK_NB)  # or the report is a live run's
        for name in FILES:
            file = out / name
            if file.exists():
                file.replace(out / f"{name}.previous")


def _identity(out: Path) -> tuple[int, int] | None:
    """What tells one writing of the report from another. None if there is no report."""
    try:
        status = (out / FILES[0]).stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
