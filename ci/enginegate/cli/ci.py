"""`enginegate ci`"""

import difflib
import shlex
from argparse import Namespace
from pathlib import Path

from enginegate.errors import ExitCode, InputError
from enginegate.plan.files import read_text
from enginegate.plan.shards import FILE_NAME, Durations
from enginegate.report.merge import gather
from enginegate.report.text import inert
from enginegate.tools.ci import github, gitlab
from enginegate.tools.ci.from_reports import measured, updated
from enginegate.tools.ci.jobs import MARK, CiPipeline, document, plan_pipeline

_PLATFORMS = {"gitlab": (gitlab.PATH, gitlab.build), "github": (github.PATH, github.build)}
_MAX_BYTES, _DIFF_LINES = 2**22, 40


def write_pipelines(root: Path) -> list[Path]:
    """Write both platforms' files for the suites in root/suites, and return their paths."""
    pipeline = plan_pipeline(root)
    texts = {root / path: _text(pipeline, platform, None) for platform, (path, _) in _PLATFORMS.items()}
    for path in texts:
        _require_generated(path)
    for path, text in texts.items():
        _write(path, text)
    return list(texts)


def main(arguments: Namespace) -> ExitCode:
    if arguments.action == "durations":
        return _durations(arguments)
    pipeline = plan_pipeline(Path())
    path = arguments.file or Path(_PLATFORMS[arguments.action][0])
    text = _text(pipeline, arguments.action, arguments.file)
    for batch in pipeline.batches:
        shards = ", ".join(f"{suite} {count}" for suite, count in batch.shards.items())
        print(f"{batch.name}: {batch.runner.backend} backend; cases: {batch.cases}; shards: {shards}")
    for gap in pipeline.gaps:
        print(f"not tested: {gap}")
    if not arguments.check:
        _require_generated(path)
        _write(path, text)
        print(f"wrote {path}")
    elif (found := _read(path)) != text:
        lines = difflib.unified_diff(found.splitlines(), text.splitlines(), str(path), "generated", n=1, lineterm="")
        print(inert("\n".join(list(lines)[:_DIFF_LINES])))
        command = _command(arguments.action, arguments.file)
        print(f"{path} is {'stale' if found else 'missing'}. Run `{command}` and commit the result.")
        return ExitCode.FAILED
    else:
        print(f"{path} is up to date")
    return ExitCode.PASSED


def _durations(arguments: Namespace) -> ExitCode:
    folder = arguments.suites or Path("suites")
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder. Name the one that holds models.yaml with --suites.")
    if not (times := measured(gather(arguments.paths, folder))):
        raise InputError("these reports hold no case that ran to its end. Give the --out folder of a run without -k.")
    _write(folder / FILE_NAME, updated(Durations() if arguments.fresh else Durations.read(folder), times).text())
    print(f"wrote {len(times)} durations to {folder / FILE_NAME}. Now run `enginegate ci gitlab` or `ci github` again.")
    return ExitCode.PASSED


def _command(platform: str, file: Path | None) -> str:
    return shlex.join(["enginegate", "ci", platform, *(["--file", str(file)] if file else [])])


def _text(pipeline: CiPipeline, platform: str, file: Path | None) -> str:
    command = _command(platform, file)
    return document(command, pipeline.gaps, _PLATFORMS[platform][1](pipeline, f"{command} --check"))


def _read(path: Path) -> str:
    return read_text(path, _MAX_BYTES) if path.exists() else ""


def _require_generated(path: Path) -> None:
    if (found := _read(path)) and not found.startswith(MARK):
        raise InputError(f"{path} was not generated, so it is left alone. Remove it, or name another with --file.")


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path} ({error.strerror}).") from None
