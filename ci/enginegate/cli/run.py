"""`enginegate run`"""

import functools
from argparse import Namespace
from dataclasses import replace

from enginegate.artifacts.store import Store
from enginegate.cli.arguments import options_from
from enginegate.cli.slurm_flags import for_the_shards, refuse_without_slurm
from enginegate.errors import ExitCode, InputError
from enginegate.launch.slurm.allocation import with_other_nodes
from enginegate.plan.machine import Machine
from enginegate.run.deferral.archive import clear_place
from enginegate.run.native.runner import NativeRunner
from enginegate.run.options import RunOptions
from enginegate.run.planning import declared_backend, make_plan, native_plans
from enginegate.run.repeating import repeat_case, repeat_step
from enginegate.run.runner import PlanRun, Work
from enginegate.tools.slurm.submit import SlurmOptions, submit


def main(arguments: Namespace) -> ExitCode:
    options = options_from(RunOptions, arguments)
    if options.record:
        for name in ("resume", "reuse", "slurm"):
            if getattr(arguments, name):
                raise InputError(f"--record writes one whole run to one file, so it cannot be given with --{name}.")
        clear_place(options.record)
    backend = declared_backend(options)
    backend.require_planned_line()
    if arguments.slurm:
        shard_arguments = for_the_shards(options.argv[2:])
        return submit(options, options_from(SlurmOptions, arguments, shard_arguments=shard_arguments), backend)
    refuse_without_slurm(arguments)

    local = Machine.detect()
    machine = with_other_nodes(local, options.mpi or backend.mpi_type, [options.out, Store().root])
    plan = make_plan(options, backend, machine)
    native = []
    for steps in native_plans(options):
        again = functools.partial(repeat_step, options, steps.suite)
        native.append(NativeRunner(steps, local, options.out / "logs", options.require_gpu, again))
    for note in (*plan.passed_over, *plan.notes):
        print(note)
    repeat = functools.partial(repeat_case, replace(options, backend=backend.name))
    work = Work(plan=plan, backend=backend, machine=machine, repeat=repeat, native=native, of_suites=True)
    return PlanRun(work, options).execute()
