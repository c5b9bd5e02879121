"""`enginegate report`"""

import gc
from argparse import Namespace
from collections.abc import Sequence

from enginegate.errors import ExitCode
from enginegate.report.files import write_report
from enginegate.report.merge import gather
from enginegate.report.results import Result, counts
from enginegate.report.runs import RunRecord
from enginegate.report.terminal import Terminal
from enginegate.tools.ci.from_reports import annotations, append_step_summary

UNCHANGED = "NOT TESTED: no case that can run has an input that changed."


def main(arguments: Namespace) -> ExitCode:
    gc.disable()  # results hold no cycles, and searching millions of them for one is slow
    try:
        return _merge(arguments)
    finally:
        gc.enable()


def nothing_changed(results: Sequence[Result], runs: Sequence[RunRecord]) -> bool:
    idle = bool(runs) and all(run.idle and run.changed_since for run in runs)
    return idle and {result.outcome for result in results} == {"skipped"}


def _merge(arguments: Namespace) -> ExitCode:
    report, terminal = gather(arguments.paths, arguments.out, arguments.expect), Terminal()
    if note := write_report(report.results, arguments.out, report.runs):
        terminal.say(note, "yellow")
    terminal.summarise(report.results, arguments.out)
    tally = counts(report.results)
    unchanged = nothing_changed(report.results, report.runs)
    if arguments.annotate:
        for line in annotations(report.results, UNCHANGED if unchanged else None):
            print(line)
        append_step_summary(arguments.out)
    if unchanged:
        terminal.say(UNCHANGED, "bold yellow")
        return ExitCode.PASSED
    if tally["failed"] or tally["errored"]:
        return ExitCode.FAILED
    return ExitCode.PASSED if tally["passed"] else ExitCode.NO_VERDICT
