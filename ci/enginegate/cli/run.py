"""`enginegate run`"""

import functools
import shlex
from argparse import Namespace

from enginegate.backends.trtllm.line import installed_line
from enginegate.cli.native import native_plans, passed_over
from enginegate.cli.plan import declared_backend, make_plan
from enginegate.cli.slurm import allocated, submit
from enginegate.errors import ExitCode, SetupError
from enginegate.plan.case import Case
from enginegate.plan.machine import Machine
from enginegate.run.native.runner import NativeRunner
from enginegate.run.runner import execute


def main(arguments: Namespace) -> ExitCode:
    backend, local = declared_backend(arguments), Machine.detect()
    if (line := getattr(backend, "line", None)) and (installed := installed_line()) not in (None, line):
        raise SetupError(f"the plan is for TensorRT-LLM {line}, but {installed} is installed. Declare that line.")
    if arguments.slurm:
        return submit(arguments, backend)
    machine = allocated(arguments, backend, local)
    plan = make_plan(arguments, backend, machine)

    def command(suite: str, case_id: str, *flags: str) -> str:
        folder = ["--suites", str(arguments.suites)] if arguments.suites else []
        return shlex.join(["enginegate", "run", suite, "--tier", arguments.tier, *flags, "-k", f"[{case_id}]", *folder])

    def repeat(case: Case) -> str:
        return command(case.suite, case.id, "--backend", backend.name, *["--share-gpu"] * arguments.share_gpu)

    def repeat_step(suite: str, step_id: str) -> str:
        variables = [f"--set={name}={value}" for name, value in arguments.variables]
        return command(suite, step_id, "--source", str(arguments.source), *variables)

    logs, require_gpu = arguments.out / "logs", arguments.require == "gpu"
    native = [
        NativeRunner(steps, local, logs, require_gpu, functools.partial(repeat_step, steps.suite))
        for steps in native_plans(arguments)
    ]
    for note in (*passed_over(arguments), *plan.notes):
        print(note)
    return execute(plan, backend, machine, arguments, repeat, arguments.keyword, native=native)
