"""`enginegate report`"""

import gc
from argparse import Namespace

from enginegate.errors import ExitCode
from enginegate.report.files import write_report
from enginegate.report.merge import gather
from enginegate.report.model import counts
from enginegate.report.terminal import Terminal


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
    if tally["failed"] or tally["errored"]:
        return ExitCode.FAILED
    return ExitCode.PASSED if tally["passed"] else ExitCode.NO_VERDICT
