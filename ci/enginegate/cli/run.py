"""`enginegate run`"""

import shlex
from argparse import Namespace

from enginegate.backends import choose_backend
from enginegate.cli.execute import execute
from enginegate.cli.plan import make_plan
from enginegate.errors import ExitCode
from enginegate.plan.case import Case
from enginegate.plan.machine import Machine


def main(arguments: Namespace) -> ExitCode:
    backend, machine = choose_backend(arguments.backend), Machine.detect()

    def repeat(case: Case) -> str:
        command = [
            "enginegate",
            "run",
            case.suite,
            "--tier",
            case.tier,
            "--backend",
            backend.name,
            "-k",
            f"[{case.id}]",
        ]
        command += ["--suites", str(arguments.suites)] if arguments.suites else []
        return shlex.join(command + ["--share-gpu"] * arguments.share_gpu)

    return execute(make_plan(arguments, backend, machine), backend, machine, arguments, repeat, arguments.keyword)
