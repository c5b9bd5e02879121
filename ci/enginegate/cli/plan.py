"""`enginegate plan`"""

import json
import sys
from argparse import Namespace

from enginegate.backends import BackendSpec, choose_backend
from enginegate.errors import ExitCode
from enginegate.models.sources import shape_of
from enginegate.plan.machine import Machine
from enginegate.plan.planner import Plan, Planner
from enginegate.plan.suite import suites_folder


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
    return plan.shard(*arguments.shard) if arguments.shard else plan


def main(arguments: Namespace) -> ExitCode:
    backend, machine = choose_backend(arguments.backend), Machine.detect()
    plan = make_plan(arguments, backend, machine)
    placed = [(case, backend.place(case, machine)) for case in plan.cases]
    if arguments.json:
        rows = [
            {
                "id": case.id,
                "suite": case.suite,
                "model": case.model_name,
                "backend": backend.name,
                "settings": dict(case.settings),
                "device": None if placement.skip else placement.device,
                "skip": placement.skip,
            }
            for case, placement in placed
        ]
        print("[" + ",\n ".join(map(json.dumps, rows)) + "]")
    else:
        width = max((len(case.id) for case in plan.cases), default=0)
        for case, placement in placed:
            print(f"{case.id:{width}}  {f'skipped here: {placement.skip}' if placement.skip else placement.device}")
    notes = [f"left out: {case.id}: {case.reason}" for case in plan.left_out]
    notes.append(
        f"{len(plan.cases)} cases in the {arguments.tier} tier on the {backend.name} backend; {len(notes)} left out"
    )
    print("\n".join(notes), file=sys.stderr if arguments.json else sys.stdout)
    return ExitCode.PASSED
