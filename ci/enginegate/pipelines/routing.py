"""Which runner takes which case."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from enginegate.backends import BackendSpec, choose_backend
from enginegate.backends.trtllm.spec import TrtllmSpec
from enginegate.models.sources import shape_of
from enginegate.pipelines.config import CiFile, GpuRunner, Runner
from enginegate.plan.described import described_machine
from enginegate.plan.machine import Machine
from enginegate.plan.planner import Plan, Planner, SetAside
from enginegate.plan.schema import Tier


def plan_for(suites: Path, names: Sequence[str], tier: Tier, backend: BackendSpec, machine: Machine) -> Plan:
    planner = Planner(
        suites, tier=tier, backend=backend.name, machine=machine, shape_of=shape_of, unsupported=backend.unsupported
    )
    return planner.plan(names)


def backend_of(runner: Runner) -> BackendSpec:
    """Whatever is installed here."""
    if runner.backend == "trtllm":
        return TrtllmSpec(line=runner.line if isinstance(runner, GpuRunner) else "1.2")
    return choose_backend(runner.backend)


def machine_of(runner: Runner) -> Machine:
    return described_machine(runner.machine if isinstance(runner, GpuRunner) else "cpu")


def pools(config: CiFile) -> list[dict[str, Runner]]:
    """The runners of a pool share its cases out. Each pool runs every case."""
    found: dict[object, dict[str, Runner]] = {}
    for name, runner in config.runners.items():
        found.setdefault((type(runner), runner.backend, getattr(backend_of(runner), "line", None)), {})[name] = runner
    return list(found.values())


def route(suites: Path, names: Sequence[str], tier: Tier, pool: dict[str, Runner]) -> dict[str, Plan]:
    """Each runner's part. A case that none can run is set aside, by the first runner with work in its suite."""
    plans: dict[str, Plan] = {}
    taken: set[str] = set()
    refused: dict[str, SetAside] = {}
    for name, runner in pool.items():
        backend, machine = backend_of(runner), machine_of(runner)
        plan, own = plan_for(suites, names, tier, backend, machine), []
        for case in (case for case in plan.cases if case.id not in taken):
            placement = backend.place(case, machine)
            if reason := placement.no_gpu if machine.gpus else placement.skip:
                needs = reason.partition("; this ")[0]
                refused[case.id] = SetAside(case, f"no {'GPU' if machine.gpus else 'CPU'} runner fits: it {needs}")
            else:
                own.append(case)
        taken.update(case.id for case in own)
        plans[name] = replace(plan, cases=own, set_aside=[])
    busy = {case.suite: plan for plan in reversed(plans.values()) for case in plan.cases}
    for aside in refused.values():
        if aside.case.id not in taken:
            busy.get(aside.case.suite, next(iter(plans.values()))).set_aside.append(aside)
    for plan in plans.values():
        plan.partial = frozenset(case.suite for other in plans.values() if other is not plan for case in other.cases)
    return plans
