"""`enginegate report`"""

from argparse import Namespace

from enginegate.errors import ExitCode
from enginegate.report.files import write_report
from enginegate.report.merge import gather
from enginegate.report.model import counts
from enginegate.report.terminal import Terminal


def main(arguments: Namespace) -> ExitCode:
    results = gather(arguments.paths, arguments.out)
    write_report(results, arguments.out)
    Terminal().summarise(results, arguments.out)
    tally = counts(results)
    if tally["failed"] or tally["errored"]:
        return ExitCode.FAILED
    return ExitCode.PASSED if tally["passed"] else ExitCode.NO_VERDICT
