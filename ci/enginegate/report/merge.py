"""Gathers the JUnit files under some paths."""

from collections.abc import Sequence
from pathlib import Path

from enginegate.errors import InputError
from enginegate.report.junit import read_junit
from enginegate.report.model import Result, problem


def gather(paths: Sequence[Path], out: Path) -> list[Result]:
    merged = (out / "junit.xml").resolve()
    files: dict[Path, Path] = {}
    results = []
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder. Give JUnit files, or folders that hold them.")
        found = sorted(path.rglob("*.xml")) if path.is_dir() else [path]
        if path.is_dir() and len(found) > 1:
            # An earlier merge into this folder would count every case twice.
            found = [file for file in found if file.resolve() != merged]
        if not found and len(paths) > 1:
            results.append(problem(path.name, "(suite)", f"{path} holds no report: its run broke or never started."))
        files |= {file.resolve(): file for file in found}
    for file in files.values():
        empty = [problem(file.parent.name or file.stem, file.name, f"{file} lists no test case.")] * (len(files) > 1)
        results += read_junit(file) or empty
    return results
