"""Asks git what has changed since a commit, and finds the cases that those files can affect."""

import os
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from enginegate.errors import GateError
from enginegate.plan.case import Case
from enginegate.plan.schema import NAMED_DATA
from enginegate.plan.shards import FILE_NAME as DURATIONS

_PROSE = (".md", ".rst")
_PICTURES = (".png", ".jpg", ".gif", ".svg")


class InDoubt(Exception):
    """Any case may have changed. The message says why."""


def defines_cases(file: Path, suites: Path) -> bool:
    return file == suites / "models.yaml" or (file.name == "suite.yaml" and file.parent.parent == suites)


def redefined(cases: Iterable[Case], before: Iterable[Case]) -> set[str]:
    """The ids that are new, or that stood for something else."""
    old = {case.id: _resolved(case) for case in before}
    return {case.id for case in cases if old.get(case.id) != _resolved(case)}


def reached(cases: Sequence[Case], files: Iterable[Path], root: Path, suites: Path) -> set[str]:
    """The ids that read one of the files, or are tested by one. All paths are resolved. Leaves YAML to `redefined`."""
    readers: dict[str, set[str]] = {}
    for case in cases:
        for name in _inputs(case):
            readers.setdefault(name, set()).add(case.id)
    inputs = [(Path(name).resolve(), ids) for name, ids in readers.items()]
    if any(suites.is_relative_to(path) for path, _ in inputs):
        raise InDoubt("a model's folder holds the suites, so no file can be told from the model's")
    found: set[str] = set()
    for file in files:
        reading = [ids for path, ids in inputs if file.resolve().is_relative_to(path)]
        found.update(*reading)
        if file.parent.parent == suites and (file.match("test_*.py") or file.name == "conftest.py"):
            found.update(case.id for case in cases if case.suite == file.parent.name)
        elif not (reading or defines_cases(file, suites) or file == suites / DURATIONS or _is_manual(file, root)):
            raise InDoubt(f"{file.relative_to(root)} changed, and any case may depend on it")
    return found


def _is_manual(file: Path, root: Path) -> bool:
    if file.parent == root:
        return file.suffix in _PROSE or file.name in ("LICENSE", "LICENSE.txt")
    return file.is_relative_to(root / "docs") and file.suffix in _PROSE + _PICTURES


def _inputs(case: Case) -> Iterator[str]:
    # The catalogue has made every folder absolute, which tells it from a hub name.
    sources = (case.model.source or "", *(adapter.source for adapter in case.model.adapters))
    yield from (source for source in sources if source.startswith(os.sep))
    yield from (task.data for task in case.tasks if task.data not in NAMED_DATA)
    if case.prompts:
        yield case.prompts


def _resolved(case: Case) -> Case:
    tasks = (
        task if task.data in NAMED_DATA else task.model_copy(update={"data": os.path.realpath(task.data)})
        for task in case.tasks
    )
    return replace(case, prompts=case.prompts and os.path.realpath(case.prompts), tasks=tuple(tasks))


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
