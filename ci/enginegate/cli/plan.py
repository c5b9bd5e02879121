"""`enginegate plan`"""

import json
import sys
from argparse import Namespace
from typing import Any

from enginegate.backends import BackendSpec, choose_backend
from enginegate.backends.spec import planned_job
from enginegate.backends.trtllm.spec import TrtllmSpec
from enginegate.cli.native import native_plans, passed_over
from enginegate.errors import ExitCode, InputError, unknown
from enginegate.plan.case import Case
from enginegate.plan.machine import Machine, described_machine
from enginegate.plan.planner import Plan
from enginegate.plan.suite import suites_folder
from enginegate.run.native.commands import plan_rows
from enginegate.run.select.runners import CiFile, Runner
from enginegate.run.select.selection import Selection, backend_of, machine_of
from enginegate.run.waivers.applying import Waivers


def make_plan(arguments: Namespace, backend: BackendSpec, machine: Machine) -> Plan:
    """`machine` is the one that runs the plan. A declared one takes its place in choosing the cases."""
    given = vars(arguments).get
    selection = Selection(
        suites=suites_folder(arguments.suites),
        names=arguments.names,
        tier=arguments.tier,
        backend=backend,
        machine=declared_machine(arguments) or machine,
        runner=given("runner"),
        any_sm=arguments.any_sm,
    )
    plan = selection.whole()
    if arguments.shard:
        plan = selection.shard(plan, *arguments.shard)
    if given("changed_since") is not None:
        plan = selection.changed(plan, arguments.changed_since, given("out"))
    return plan


def declared_backend(arguments: Namespace) -> BackendSpec:
    """What --runner and --line declare comes before what is installed."""
    if runner := _runner(arguments):
        return backend_of(runner)
    if not arguments.line:
        return choose_backend(arguments.backend)
    if arguments.backend not in (None, "trtllm"):
        raise InputError("--line chooses a line of TensorRT-LLM. Use it with --backend trtllm.")
    return TrtllmSpec(line=arguments.line)


def main(arguments: Namespace) -> ExitCode:
    backend, machine = declared_backend(arguments), declared_machine(arguments) or Machine.detect()
    plan = make_plan(arguments, backend, machine)
    rows = [_row(case, backend, machine, arguments.commands) for case in plan.cases]
    native = native_plans(arguments, backend.line if isinstance(backend, TrtllmSpec) else "1.2")
    rows += [row for steps in native for row in plan_rows(steps, machine, arguments.commands)]
    stale = Waivers(suites_folder(arguments.suites), backend.name, machine).notes()
    if arguments.json:
        print("[" + ",\n ".join(map(json.dumps, rows)) + "]")
    else:
        width = max((len(row["id"]) for row in rows), default=0)
        for row in rows:
            print(f"{row['id']:{width}}  " + (f"skipped here: {row['skip']}" if row["skip"] else row["device"]))
            for command in row.get("commands", ()):
                print(f"    {command}")
    left_out = [*plan.left_out, *(step for steps in native for step in steps.left_out)]
    notes = [f"left out: {case.id}: {case.reason}" for case in left_out] + [f"waiver {note}" for note in stale]
    notes += [f"set aside: {aside.case.id}: {aside.reason}" for aside in plan.set_aside] + plan.notes
    line = f" ({backend.line} line)" if isinstance(backend, TrtllmSpec) else ""
    where = f"in the {arguments.tier} tier on the {backend.name} backend{line}"
    notes += [*passed_over(arguments), f"{len(rows)} cases {where}; {len(left_out)} left out"]
    print("\n".join(notes), file=sys.stderr if arguments.json else sys.stdout)
    return ExitCode.PASSED


def declared_machine(arguments: Namespace) -> Machine | None:
    if runner := _runner(arguments):
        return machine_of(runner)
    return described_machine(arguments.machine) if getattr(arguments, "machine", None) else None


def _runner(arguments: Namespace) -> Runner | None:
    if (name := getattr(arguments, "runner", None)) is None:
        return None
    runners = CiFile.read(suites_folder(arguments.suites)).runners
    if name not in runners:
        raise InputError(f"--runner: {unknown('runner', name, runners)} See ci.yaml in the suites folder.")
    if arguments.machine or arguments.line or arguments.any_sm:
        raise InputError("--runner declares the machine. Leave out --machine, --line and --any-sm.")
    if arguments.backend not in (None, runners[name].backend):
        raise InputError(f"the runner {name} has the {runners[name].backend} backend, not {arguments.backend}.")
    return runners[name]


def _row(case: Case, backend: BackendSpec, machine: Machine, with_commands: bool) -> dict[str, Any]:
    placement = backend.place(case, machine)
    row = {
        "id": case.id,
        "suite": case.suite,
        "model": case.model_name,
        "backend": backend.name,
        "settings": vars(case.settings),
        "device": None if placement.skip else placement.device,
        "skip": placement.skip,
    }
    if with_commands:
        return row | {
            "commands": list(backend.commands(planned_job(case, "cuda" if placement.skip else placement.device)))
        }
    return row
