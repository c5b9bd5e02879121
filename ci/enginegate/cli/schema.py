"""`enginegate schema`"""

from argparse import Namespace

from enginegate.errors import ExitCode
from enginegate.tools.init.schemas import write_schemas


def main(arguments: Namespace) -> ExitCode:
    for path in write_schemas(arguments.folder):
        print(path)
    return ExitCode.PASSED
