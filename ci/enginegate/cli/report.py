"""`enginegate report`"""

import gc
from argparse import Namespace

from enginegate.errors import ExitCode
from enginegate.report.files import write_report
from enginegate.report.merge import UNCHANGED, gather, nothing_changed
from enginegate.report.results import counts, exit_code, verdict
from enginegate.report.terminal import Terminal
from enginegate.tools.ci.from_reports import annotations, append_step_summary, with_gpu_jobs_off


def main(arguments: Namespace) -> ExitCode:
    gc.disable()  # results hold no cycles, and searching millions of them for one is slow
    try:
        return _merge(arguments)
    finally:
        gc.enable()


def _merge(arguments: Namespace) -> ExitCode:
    report = gather(arguments.paths, arguments.out, arguments.expect)
    report = with_gpu_jobs_off(report, arguments.gpu_jobs_off)
    terminal = Terminal()
    if note := write_report(report.results, arguments.out, report.runs):
        terminal.say(note, "yellow")
    terminal.summarise(report.results, arguments.out, report.runs)
    unchanged = nothing_changed(report.results, report.runs)
    if arguments.annotate:
        for line in annotations(report.results, UNCHANGED if unchanged else None):
            print(line)
        append_step_summary(arguments.out)
    if unchanged:
        terminal.say(UNCHANGED, "bold yellow")
        return ExitCode.PASSED
    if counts(report.results)["errored"]:
        return ExitCode.FAILED  # an error fails a merge, though it leaves a run with no verdict
    return exit_code(verdict(report.results))
