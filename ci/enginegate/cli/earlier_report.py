"""Retires the report that a command is to replace. It reads the bare words, since they may be too wrong to parse."""

import contextlib
import difflib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from enginegate.report.stale import is_input_of_merge, is_recording, never_stale

_DEFAULT_OUT = {"run": "reports", "check": "reports", "judge": "reports", "report": "reports", "repro": "reports/repro"}
"""The commands that write a report, and where."""
_LIKENESS = 0.65
"""How like one of them a mistyped command must be, from 0 to 1. No other command comes this near."""
_WRITE_NOTHING = ("-h", "--he", "--hel", "--help", "--version")
_OUT_FLAGS = ("--o", "--ou", "--out", "--output", "--out-dir", "--outdir", "--output-dir", "-o", "-out")
"""`--out`, and what people type for it. They still say which report was to be replaced."""


def report_command(argv: Sequence[str]) -> str | None:
    """The command that the words ask for, mistyped or not, if it writes a report."""
    if not argv or set(argv) & set(_WRITE_NOTHING):
        return None
    if argv[0] == "repro" and "--dry-run" in argv:
        return None
    if argv[0].startswith("-"):  # a flag that was put before its command
        meant = [word for word in argv if word in _DEFAULT_OUT]
    else:
        typed = argv[0].lower()
        meant = [command for command in _DEFAULT_OUT if sorted(command) == sorted(typed)]  # two letters were swapped
        meant += difflib.get_close_matches(typed, _DEFAULT_OUT, n=1, cutoff=_LIKENESS)
    return meant[0] if meant else None


@contextlib.contextmanager
def retiring_report(argv: Sequence[str]) -> Iterator[None]:
    """However the block ends, no earlier report is left where the command writes, unless the command reads it."""
    command = report_command(argv)
    if command is None:
        yield
        return
    given, others = _split(argv if argv[0].startswith("-") else argv[1:])
    out = Path(given or _DEFAULT_OUT[command])
    if command in ("run", "check"):
        _remove_recording(argv)
    with contextlib.ExitStack() as retired:
        if command == "report" and is_input_of_merge(out, others):
            retired.enter_context(never_stale(out, keep=["junit.xml"]))
        elif command != "repro" or not any(_is_report_in(out, path) for path in others):
            retired.enter_context(never_stale(out))
        if "--slurm" in argv and "--resume" not in argv:
            for shard in out.glob("shards/*"):
                retired.enter_context(never_stale(shard))
        yield


def _remove_recording(argv: Sequence[str]) -> None:
    """An earlier recording must not be judged in the place of one that this command fails to make."""
    for word, following in zip(argv, [*argv[1:], ""], strict=True):
        flag, equals, value = word.partition("=")
        file = Path(value if equals else following)
        with contextlib.suppress(OSError):
            if flag == "--record" and file.is_file() and is_recording(file):
                file.unlink()


def _split(words: Sequence[str]) -> tuple[str | None, list[Path]]:
    """The last folder that is given for the report, and the other words as the paths that they may be."""
    out = None
    others = []
    remaining = iter(words)
    for word in remaining:
        flag, equals, value = word.partition("=")
        if flag in _OUT_FLAGS:
            folder = value if equals else next(remaining, None)
            if folder is not None and (equals or not folder.startswith("--")):
                out = folder or "."
        else:
            others.append(Path(word))
    return out, others


def _is_report_in(out: Path, report: Path) -> bool:
    """`report` is a report's folder, or one of its files."""
    real = Path(os.path.realpath(report))
    folder = real.parent if os.path.isfile(real) else real  # noqa: PTH113 (unlike Path's, it takes any word)
    return folder == Path(os.path.realpath(out))
