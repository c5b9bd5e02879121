"""`enginegate ci`"""

from argparse import Namespace
from pathlib import Path

from enginegate.errors import ExitCode
from enginegate.plan.shards import FILE_NAME
from enginegate.report.text import inert
from enginegate.tools.ci.files import PipelineFile
from enginegate.tools.ci.from_reports import update_durations
from enginegate.tools.ci.jobs import CiPipeline, plan_pipeline

_DIFF_LINES = 40


def main(arguments: Namespace) -> ExitCode:
    if arguments.action == "durations":
        return _durations(arguments)
    pipeline = plan_pipeline(Path())
    file = PipelineFile(pipeline, arguments.action, arguments.file)
    _describe(pipeline)
    if arguments.check:
        return _check(file)
    file.write()
    print(f"wrote {file.path}")
    return ExitCode.PASSED


def _describe(pipeline: CiPipeline) -> None:
    for batch in pipeline.batches:
        shards = ", ".join(f"{suite} {count}" for suite, count in batch.shards.items())
        print(f"{batch.name}: {batch.runner.backend} backend; cases: {batch.cases}; shards: {shards}")
    for batch in pipeline.judging:
        print(f"{batch.name}: one job for each recording, on {batch.runner_name}")
    for gap in pipeline.gaps:
        print(f"not tested: {gap}")
    if pipeline.gpu_tiers:
        print(pipeline.switch_note())


def _check(file: PipelineFile) -> ExitCode:
    found = file.on_disk()
    if found == file.text:
        print(f"{file.path} is up to date")
        return ExitCode.PASSED
    if file.is_first_releases(found):
        print(f"{file.path} has the right jobs, but its report cannot say when the GPU jobs were off.")
        print(f"An earlier release wrote it. Run `{file.command}` and commit the result.")
        return ExitCode.PASSED
    print(inert("\n".join(file.diff(found)[:_DIFF_LINES])))
    print(f"{file.path} is {'stale' if found else 'missing'}. Run `{file.command}` and commit the result.")
    return ExitCode.FAILED


def _durations(arguments: Namespace) -> ExitCode:
    suites = arguments.suites or Path("suites")
    count = update_durations(arguments.paths, suites, arguments.fresh)
    print(f"wrote {count} durations to {suites / FILE_NAME}. Now run `enginegate ci gitlab` or `ci github` again.")
    return ExitCode.PASSED
