"""Which cases some changed files can affect."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from enginegate.plan.case import Case
from enginegate.plan.durations import FILE_NAME as DURATIONS
from enginegate.plan.schema import NAMED_DATA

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
