"""Narrows the plan to what one job should run: its runner's cases, its shard of them, and those that changed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from enginegate.backends import BackendSpec
from enginegate.errors import InputError
from enginegate.pipelines.config import CiFile
from enginegate.pipelines.history import changed_cases
from enginegate.pipelines.routing import plan_for, pools, route
from enginegate.plan.case import Case
from enginegate.plan.changes import InDoubt
from enginegate.plan.machine import Machine
from enginegate.plan.planner import Plan
from enginegate.plan.schema import Tier
from enginegate.plan.suite import suite_names
from enginegate.store.keys import key_of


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
