"""`enginegate plan`"""

import json
import sys
from argparse import Namespace
from dataclasses import replace
from typing import Any

from enginegate.backends import BackendSpec, choose_backend
from enginegate.backends.trtllm.spec import TrtllmSpec
from enginegate.cli.native import native_plans, passed_over
from enginegate.errors import ExitCode, InputError
from enginegate.harness.jobs import planned_job
from enginegate.models.sources import shape_of
from enginegate.native import plan_rows
from enginegate.plan.case import Case
from enginegate.plan.described import described_machine
from enginegate.plan.machine import Machine
from enginegate.plan.planner import Plan, Planner
from enginegate.plan.suite import suites_folder
from enginegate.waiving import Waiving


def make_plan(arguments: Namespace, backend: BackendSpec, machine: Machine) -> Plan:
    planner = Planner(
        suites_folder(arguments.suites),
        tier=arguments.tier,
        backend=backend.name,
        machine=machine,
        shape_of=shape_of,
        unsupported=backend.unsupported,
    )
    plan = planner.plan(arguments.names)
    if arguments.any_sm:
        plan.cases = [replace(case, needs=case.needs.model_copy(update={"max_sm": None})) for case in plan.cases]
    return plan.shard(*arguments.shard) if arguments.shard else plan


def main(arguments: Namespace) -> ExitCode:
    backend = _backend(arguments)
    machine = described_machine(arguments.machine) if arguments.machine else Machine.detect()
    plan = make_plan(arguments, backend, machine)
    rows = [_row(case, backend, machine, arguments.commands) for case in plan.cases]
    native = native_plans(arguments, backend.line if isinstance(backend, TrtllmSpec) else "1.2")
    rows += [row for steps in native for row in plan_rows(steps, machine, arguments.commands)]
    stale = Waiving(suites_folder(arguments.suites), backend.name, machine).notes()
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
    line = f" ({backend.line} line)" if isinstance(backend, TrtllmSpec) else ""
    where = f"in the {arguments.tier} tier on the {backend.name} backend{line}"
    notes += [*passed_over(arguments), f"{len(rows)} cases {where}; {len(left_out)} left out"]
    print("\n".join(notes), file=sys.stderr if arguments.json else sys.stdout)
    return ExitCode.PASSED


def _backend(arguments: Namespace) -> BackendSpec:
    if not arguments.line:
        return choose_backend(arguments.backend)
    if arguments.backend not in (None, "trtllm"):
        raise InputError("--line chooses a line of TensorRT-LLM. Use it with --backend trtllm.")
    return TrtllmSpec(line=arguments.line)


def _row(case: Case, backend: BackendSpec, machine: Machine, with_commands: bool) -> dict[str, Any]:
    placement = backend.place(case, machine)
    row = {
        "id": case.id,
        "suite": case.suite,
        "model": case.model_name,
        "backend": backend.name,
        "settings": dict(case.settings),
        "device": None if placement.skip else placement.device,
        "skip": placement.skip,
    }
    if with_commands:
        return row | {
            "commands": list(backend.commands(planned_job(case, "cuda" if placement.skip else placement.device)))
        }
    return row
