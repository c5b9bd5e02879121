"""Narrows the plan to what one job should run: its runner's cases, its shard of them, and those that changed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from enginegate.artifacts.digests import key_of
from enginegate.artifacts.sources import shape_of
from enginegate.backends import BackendSpec, choose_backend
from enginegate.backends.trtllm.spec import TrtllmSpec
from enginegate.errors import InputError
from enginegate.plan.case import Case
from enginegate.plan.machine import Machine, described_machine
from enginegate.plan.planner import Plan, Planner, SetAside
from enginegate.plan.schema import Tier
from enginegate.plan.suite import suite_names
from enginegate.run.select.changes import InDoubt, changed_cases
from enginegate.run.select.runners import CiFile, GpuRunner, Runner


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


@dataclass(frozen=True, kw_only=True)
class Selection:
    suites: Path
    names: Sequence[str]
    tier: Tier
    backend: BackendSpec
    machine: Machine
    """The one to plan for, which may be described."""
    runner: str | None = None
    any_sm: bool = False

    def whole(self) -> Plan:
        if self.runner:
            pool = next(pool for pool in pools(CiFile.read(self.suites)) if self.runner in pool)
            plan = route(self.suites, self.names, self.tier, pool)[self.runner]
            # A suite that is named and has no case here stays, and becomes an error.
            return plan if self.names else replace(plan, suites=plan.suites_of(plan.cases) or plan.suites)
        plan = plan_for(self.suites, self.names, self.tier, self.backend, self.machine)
        if self.any_sm:
            plan.cases = [replace(case, needs=case.needs.model_copy(update={"max_sm": None})) for case in plan.cases]
        return plan

    def shard(self, whole: Plan, index: int, count: int) -> Plan:
        ids = [case.id for case in whole.cases] + [case.id for case in whole.left_out]
        if not self.machine.described and count > 1 and (auto := next((i for i in ids if i.endswith("tp_auto")), None)):
            raise InputError(
                f"{auto} takes its TP from the GPUs, so runners could split the plan differently. "
                "Give every shard the same --machine, such as 8xH100 or cpu."
            )
        seconds = whole.seconds()
        cases = sorted((case.id, case.settings.tp, seconds[case.id]) for case in whole.cases)
        digest = key_of([self.backend.name, getattr(self.backend, "line", None), cases])[:12]
        return replace(whole.shard(index, count), digest=digest)

    def changed(self, plan: Plan, ref: str, out: Path | None) -> Plan:
        def plan_from(folder: Path) -> list[Case]:
            names = [name for name in plan.suites if name in suite_names(folder)]
            return replace(self, suites=folder, names=names).whole().cases if names else []

        try:
            ids = changed_cases(plan.cases, self.suites, ref, plan_from, out)
        except InDoubt as doubt:
            return replace(plan, notes=[*plan.notes, f"--changed-since leaves nothing out: {doubt}"])
        reason = f"not tested: no input changed since {ref}"
        note = f"{len(ids)} of {len(plan.cases)} cases have inputs that changed since {ref}"
        plan = plan.without({case.id: reason for case in plan.cases if case.id not in ids})
        return replace(plan, notes=[*plan.notes, note])
