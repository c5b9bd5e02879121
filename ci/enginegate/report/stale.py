"""Keeps an earlier report from standing in for a command that ended before it wrote its own."""

import contextlib
import fcntl
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

FILES = ("junit.xml", "summary.json", "summary.md", "index.html")
JOURNAL = "journal.jsonl"
MANIFEST = "enginegate-recording.json"
"""The first member of a recording, which is a zip file."""
_FIRST_NAME_OFFSET = 30
"""Where a zip file has the name of its first member."""


@contextlib.contextmanager
def never_stale(out: Path, keep: Collection[str] = ()) -> Iterator[None]:
    """Rename the report's files, but for those in `keep`, and remove each once the block has written a new one.

    They are renamed first, since a signal may end the block, and not removed, since a typo should not destroy them.
    """
    retired = []
    if not _has_live_run(out):
        for name in FILES:
            if name not in keep:
                with contextlib.suppress(OSError):
                    (out / name).replace(out / f"{name}.previous")
                    retired.append(name)
    try:
        yield
    finally:
        for name in retired:
            with contextlib.suppress(OSError):
                if (out / name).exists():
                    (out / f"{name}.previous").unlink()


def is_recording(file: Path) -> bool:
    """Whether the file begins as a recording does. It may still be damaged."""
    with file.open("rb") as stream:
        start = stream.read(_FIRST_NAME_OFFSET + len(MANIFEST))
    return start.startswith(b"PK") and start[_FIRST_NAME_OFFSET:] == MANIFEST.encode()


def is_input_of_merge(out: Path, paths: Sequence[Path]) -> bool:
    """Whether a merge of these paths would read the junit.xml in `out`, and not pass over it as an earlier merge."""
    own = Path(os.path.realpath(out / "junit.xml"))
    for path in paths:
        if Path(os.path.realpath(path)) == own:
            return True
        if os.path.isdir(path):  # noqa: PTH112 (unlike Path's, it takes any word of a command line)
            found = {Path(os.path.realpath(file)) for file in xml_under(path)}
            if found == {own} or (own in found and ((out / JOURNAL).is_file() or not wrote_junit_in(out))):
                return True
    return False


def wrote_junit_in(out: Path) -> bool:
    """Whether the folder's junit.xml is enginegate's, which always has a summary beside it."""
    return any(out.glob("summary.json*"))


def xml_under(folder: Path) -> list[Path]:
    """The XML files at any depth. A link to nothing is kept, to become an error."""
    return sorted(file for file in folder.rglob("*.[xX][mM][lL]") if file.is_file() or not file.exists())


def _has_live_run(out: Path) -> bool:
    try:
        with (out / JOURNAL).open("r+") as journal:
            fcntl.flock(journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Any other error means that there is no journal, or that this filesystem has no locks.
        return isinstance(error, BlockingIOError)
    return False
