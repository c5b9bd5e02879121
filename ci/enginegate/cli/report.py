"""`enginegate report`"""

import gc
from argparse import Namespace

from enginegate.errors import ExitCode
from enginegate.pipelines.annotations import annotations, append_step_summary
from enginegate.report.files import write_report
from enginegate.report.merge import gather
from enginegate.report.model import counts
from enginegate.report.terminal import Terminal

_UNCHANGED = "NOT TESTED: no case that can run has an input that changed."


def main(arguments: Namespace) -> ExitCode:
    gc.disable()  # results hold no cycles, and searching millions of them for one is slow
    try:
        return _merge(arguments)
    finally:
        gc.enable()


def _merge(arguments: Namespace) -> ExitCode:
    report, terminal = gather(arguments.paths, arguments.out, arguments.expect), Terminal()
    if note := write_report(report.results, arguments.out, report.runs):
        terminal.say(note, "yellow")
    terminal.summarise(report.results, arguments.out)
    tally = counts(report.results)
    runs = report.runs
    unchanged = runs and tally["skipped"] == tally["tests"] > 0 and all(run.idle and run.changed_since for run in runs)
    if arguments.annotate:
        for line in annotations(report.results, _UNCHANGED if unchanged else None):
            print(line)
        append_step_summary(arguments.out)
    if unchanged:
        terminal.say(_UNCHANGED, "bold yellow")
        return ExitCode.PASSED
    if tally["failed"] or tally["errored"]:
        return ExitCode.FAILED
    return ExitCode.PASSED if tally["passed"] else ExitCode.NO_VERDICT
