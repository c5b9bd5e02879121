"""`enginegate judge`"""

from argparse import Namespace

from enginegate.cli.arguments import options_from
from enginegate.errors import ExitCode
from enginegate.run.deferral.judging import JudgeOptions, judge


def main(arguments: Namespace) -> ExitCode:
    return judge(options_from(JudgeOptions, arguments))
