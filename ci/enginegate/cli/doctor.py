"""`enginegate doctor`"""

from argparse import Namespace

from enginegate.cli.arguments import options_from
from enginegate.errors import ExitCode
from enginegate.report.terminal import Terminal
from enginegate.run.options import PlanOptions
from enginegate.tools.doctor import BROKEN, diagnose


def main(arguments: Namespace) -> ExitCode:
    rows = diagnose(options_from(PlanOptions, arguments))
    Terminal().table(("", "state", "detail"), rows)
    return ExitCode.NO_VERDICT if any(state == BROKEN for _, state, _ in rows) else ExitCode.PASSED
