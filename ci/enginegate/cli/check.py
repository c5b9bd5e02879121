"""`enginegate check`"""

import functools
from argparse import Namespace
from dataclasses import replace

from enginegate.backends import choose_backend
from enginegate.cli.arguments import options_from
from enginegate.errors import ExitCode
from enginegate.plan.machine import Machine
from enginegate.run.deferral.archive import clear_place
from enginegate.run.named_files import check_data
from enginegate.run.options import CheckOptions, RunOptions
from enginegate.run.qualify.case import explain, make_case, plan_of
from enginegate.run.repeating import repeat_check
from enginegate.run.runner import PlanRun, Work


def main(arguments: Namespace) -> ExitCode:
    wanted = options_from(CheckOptions, arguments)
    options = options_from(RunOptions, arguments, names=["check"])
    if options.record:
        clear_place(options.record)
    backend = choose_backend(options.backend)
    backend.require_installed()
    plan = plan_of(make_case(wanted, backend, recording=options.record is not None))
    explain(plan, wanted, backend)
    for note in [*plan.notes, *check_data(plan.cases)]:
        print(note)
    repeat = functools.partial(repeat_check, wanted, replace(options, backend=backend.name))
    work = Work(plan=plan, backend=backend, machine=Machine.detect(), repeat=repeat, verbose=True)
    return PlanRun(work, options).execute()
