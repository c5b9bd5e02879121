"""Keeps an earlier run's report from standing in for a run that could not start."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

FILES = ("junit.xml", "summary.json", "summary.md", "index.html")
JOURNAL = "journal.jsonl"


@contextlib.contextmanager
def never_stale(out: Path) -> Iterator[None]:
    """If the block fails without writing a report, the old one is renamed. A typo should not destroy it."""
    before = _identity(out)
    try:
        yield
    except BaseException:
        if before and _identity(out) == before:
            with contextlib.suppress(OSError), (out / JOURNAL).open("a") as journal:
                fcntl.flock(journal, fcntl.LOCK_EX | fcntl.LOCK_NB)  # or the report is a live run's
                for file in filter(Path.exists, (out / name for name in FILES)):
                    file.replace(file.with_name(f"{file.name}.previous"))
        raise


def _identity(out: Path) -> tuple[int, int] | None:
    try:
        status = (out / FILES[0]).stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
