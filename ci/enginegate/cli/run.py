"""`enginegate run`"""

import functools
import shlex
from argparse import Namespace

from enginegate.artifacts.store import Store
from enginegate.backends import BackendSpec
from enginegate.cli.arguments import options_from
from enginegate.cli.slurm_flags import for_the_shards, refuse_without_slurm
from enginegate.errors import ExitCode
from enginegate.launch.slurm.allocation import with_other_nodes
from enginegate.plan.case import Case
from enginegate.plan.machine import Machine
from enginegate.run.native.runner import NativeRunner
from enginegate.run.options import RunOptions
from enginegate.run.planning import declared_backend, make_plan, native_plans
from enginegate.run.runner import PlanRun, Work
from enginegate.tools.slurm.submit import SlurmOptions, submit


def main(arguments: Namespace) -> ExitCode:
    options = options_from(RunOptions, arguments)
    backend = declared_backend(options)
    backend.require_planned_line()
    if arguments.slurm:
        shard_arguments = for_the_shards(options.argv[2:])
        return submit(options, options_from(SlurmOptions, arguments, shard_arguments=shard_arguments), backend)
    refuse_without_slurm(arguments)

    local = Machine.detect()
    machine = with_other_nodes(local, arguments.mpi or backend.mpi_type, [options.out, Store().root])
    plan = make_plan(options, backend, machine)
    native = []
    for steps in native_plans(options):
        repeat_step = functools.partial(_repeat_step, options, steps.suite)
        native.append(NativeRunner(steps, local, options.out / "logs", options.require_gpu, repeat_step))
    for note in (*plan.passed_over, *plan.notes):
        print(note)
    repeat = functools.partial(_repeat_case, options, backend)
    work = Work(plan=plan, backend=backend, machine=machine, repeat=repeat, native=native, of_suites=True)
    return PlanRun(work, options).execute()


def _repeat_case(options: RunOptions, backend: BackendSpec, case: Case) -> str:
    flags = ["--backend", backend.name]
    if options.share_gpu:
        flags.append("--share-gpu")
    return _command(options, case.suite, case.id, flags)


def _repeat_step(options: RunOptions, suite: str, step: str) -> str:
    variables = [f"--set={name}={value}" for name, value in options.variables.items()]
    return _command(options, suite, step, ["--source", str(options.source), *variables])


def _command(options: RunOptions, suite: str, only: str, flags: list[str]) -> str:
    """The command that runs one case or step of this run alone."""
    command = ["enginegate", "run", suite, "--tier", options.tier, *flags, "-k", f"[{only}]"]
    if options.suites:
        command += ["--suites", str(options.suites)]
    return shlex.join(command)
