"""Asks git what has changed since a commit."""

import os
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from enginegate.errors import GateError
from enginegate.plan.case import Case
from enginegate.plan.changes import InDoubt, defines_cases, reached, redefined

_GIT_SECONDS = 60


def changed_cases(
    cases: Sequence[Case], suites: Path, ref: str, plan_from: Callable[[Path], Sequence[Case]], out: Path | None = None
) -> set[str]:
    """The ids whose inputs differ between the working tree and the commit where it left `ref`. Raises InDoubt."""
    suites = suites.resolve()
    root = Path(_text(suites, f"git cannot read a repository at {suites}", "rev-parse", "--show-toplevel")).resolve()
    if _text(root, "git cannot read the repository", "rev-parse", "--is-shallow-repository") != "false":
        raise InDoubt("the clone is shallow")
    _git(suites, f"git does not track {suites}", "ls-files", "--error-unmatch", "models.yaml")
    commit = _text(root, f"git knows no commit '{ref}'", "rev-parse", "--verify", "--end-of-options", ref + "^{commit}")
    base = _text(root, f"HEAD shares no history with '{ref}'", "merge-base", "HEAD", commit)
    files = _files(root, "diff", "-z", "--name-only", "--no-renames", "--ignore-submodules=none", base, "--")
    ours = out.resolve() if out and not suites.is_relative_to(out.resolve()) else None
    for file in _files(root, "ls-files", "-z", "--others", "--exclude-standard"):
        if "__pycache__" not in file.parts and not (ours and file.is_relative_to(ours)):
            files.append(file)
    found = reached(cases, files, root, suites)
    if definitions := [file for file in files if defines_cases(file, suites)]:
        before = {file: _content(root, base, file) for file in definitions}
        found |= _redefined_since(before, cases, suites, plan_from)
    return found


def _redefined_since(
    before: Mapping[Path, bytes | None],
    cases: Sequence[Case],
    suites: Path,
    plan_from: Callable[[Path], Sequence[Case]],
) -> set[str]:
    """Plan from the earlier YAML files, amid links to all else, so that their relative paths lead where they did."""

    def mirror(folder: Path, copy: Path) -> None:
        copy.mkdir(exist_ok=True)
        for entry in folder.iterdir():
            if entry in before:
                if (content := before[entry]) is not None:
                    (copy / entry.name).write_bytes(content)
            elif any(file.is_relative_to(entry) for file in before):
                mirror(entry, copy / entry.name)
            else:
                (copy / entry.name).symlink_to(entry)

    with tempfile.TemporaryDirectory() as scratch:
        try:
            mirror(suites.parent, Path(scratch))
            return redefined(cases, plan_from(Path(scratch, suites.name)))
        except (GateError, OSError):
            raise InDoubt("the suites as they were cannot be planned") from None


def _content(root: Path, commit: str, file: Path) -> bytes | None:
    try:
        return _git(root, "", "cat-file", "blob", f"{commit}:{file.relative_to(root)}")
    except InDoubt:
        return None


def _files(root: Path, *arguments: str) -> list[Path]:
    names = _git(root, "git cannot list the changes", *arguments).split(b"\0")
    return [root / os.fsdecode(name) for name in names if name]


def _text(folder: Path, doubt: str, *arguments: str) -> str:
    return os.fsdecode(_git(folder, doubt, *arguments)).removesuffix("\n")


def _git(folder: Path, doubt: str, *arguments: str) -> bytes:
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_SECONDS, check=True)
    except (OSError, subprocess.SubprocessError):
        raise InDoubt(doubt) from None
    return done.stdout
