"""The pytest plugin that hands cases to lanes. What cannot run beside others is left to pytest's own loop."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import Any

import psutil
import pytest

from enginegate.harness.gpus import has_shared_memory
from enginegate.launch.slurm.srun import Allocation
from enginegate.plan.case import Case
from enginegate.plan.machine import Gpu, Machine
from enginegate.plan.placement import Placement
from enginegate.run.parallel import packing as host
from enginegate.run.parallel.lane import Done, Prepare, RunCase, Vacate, serve
from enginegate.run.parallel.packing import Demand, Packing, lanes_worth_starting
from enginegate.run.parallel.pool import Lane, LanePool
from enginegate.run.plugin import GatePlugin, case_of, is_timed
from enginegate.run.recording import ResultSink, ResultsPlugin

_PREPARED_AHEAD = 2


class Dispatcher:
    def __init__(
        self,
        gates: GatePlugin,
        recorder: ResultsPlugin,
        scribe: ResultSink,
        jobs: int,
        left_running: Callable[[Sequence[psutil.Process], Sequence[str]], None],
    ) -> None:
        """Without `jobs`, only suites that allow it run side by side. `left_running` is told what some checks left."""
        self._gates, self._recorder, self._scribe, self._jobs = gates, recorder, scribe, jobs
        self._left_running = left_running
        self._checks: dict[str, list[pytest.Item]] = {}
        self._prepared: dict[str, str | None] = {}
        """For each case that was prepared ahead, why its build failed, if it did."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, Any]:
        for item in session.items:
            if case := case_of(item):
                self._checks.setdefault(case.id, []).append(item)
        own = self._gates.session
        demands = self._demands([case for items in self._checks.values() if (case := self._if_parallel(items))])
        if self._lanes(demands, len(own.machine.gpus)) > 1:
            usable = [gpu for gpu in own.machine.gpus if any(self._takes(d, gpu) for d in demands)]
            machine = own.take_free_gpus(usable, most=sum(demand.gpus for demand in demands))
            demands = [d for d in demands if len(set(self._place(d.case, machine).gpus)) == d.gpus]
            if (count := self._lanes(demands, len(machine.gpus))) > 1:
                self._run(demands, machine, count)
                done = {demand.case.id for demand in demands}
                session.items[:] = [item for item in session.items if getattr(case_of(item), "id", None) not in done]
            own.leases.keep_only(())
        return (yield)

    def _if_parallel(self, items: Sequence[pytest.Item]) -> Case | None:
        """A server is one for all cases, a timing needs the host to itself, and Slurm places ranks on its own."""
        case, session = case_of(items[0]), self._gates.session
        assert case is not None
        alone = case.server or any(map(is_timed, items)) or isinstance(session.machine, Allocation)
        allowed = self._jobs or case.suite in self._gates.plan.parallel
        return case if allowed and not alone else None

    def _demands(self, cases: Sequence[Case]) -> list[Demand]:
        session = self._gates.session
        placed = [(case, self._place(case, session.machine)) for case in cases]
        return [
            host.demand_of(case, placement, session)
            for case, placement in placed
            if not placement.skip and (len(set(placement.gpus)) < 2 or has_shared_memory())
        ]

    def _place(self, case: Case, machine: Machine) -> Placement:
        return self._gates.session.backend.place(case, machine, self._gates.session.share_gpu)

    def _takes(self, demand: Demand, gpu: Gpu) -> bool:
        alike = replace(self._gates.session.machine, gpus=(gpu,) * demand.gpus)
        return bool(self._place(demand.case, alike).gpus)

    def _lanes(self, demands: Sequence[Demand], gpus: int) -> int:
        if self._jobs:
            return min(self._jobs, len(demands))
        return lanes_worth_starting(len(demands), gpus * any(demand.gpus for demand in demands), host.cores())

    def _run(self, demands: Sequence[Demand], machine: Machine, count: int) -> None:
        session, cores = self._gates.session, host.cores()
        packing = Packing(
            demands, machine, self._place, cores=cores, host_gb=host.memory_gb(), occupied_gb=session.occupied_gb
        )
        at_once = count if session.backend.shares_gpus() or not machine.gpus else min(count, len(machine.gpus))
        share = max(1, cores // at_once)
        self._scribe.say(f"{len(demands)} cases run side by side, in up to {count} lanes", "dim")
        with LanePool(
            count,
            lambda link, number: serve(link, number, share, self._gates, self._recorder, self._checks),
            self._scribe,
        ) as crew:
            while self._give_orders(crew, packing):
                lane, answer = crew.next_answer()
                self._settle(lane, answer, packing)
                if answer is None:
                    crew.dismiss(lane)
            for lane in crew.started():
                self._left_running(lane.leftovers(), lane.checks)

    def _give_orders(self, crew: LanePool, packing: Packing) -> bool:
        """Returns whether any lane is now at work."""
        for lane in sorted(crew.idle(), key=lambda lane: (not packing.holds(lane.number), not lane.pid)):
            preparing = {other.order.case for other in crew.started() if isinstance(other.order, Prepare)}
            if booking := packing.book(lane.number, not_yet=preparing):
                name = booking.demand.case.id
                crew.order(lane, RunCase(name, booking.placement, self._prepared.get(name)))
            elif (packing.holds(lane.number) and not preparing) or (lane.warm and not packing.waiting):
                crew.order(lane, Vacate())
            elif not packing.holds(lane.number) and not preparing and (name := self._to_prepare(packing)):
                self._prepared[name] = None
                crew.order(lane, Prepare(name))
        return any(lane.order for lane in crew.started())

    def _to_prepare(self, packing: Packing) -> str:
        for demand in packing.waiting[:_PREPARED_AHEAD]:
            name = demand.case.id
            wanted = any(
                "engine" in getattr(item, "fixturenames", ()) and not self._recorder.is_waived_away(item)
                for item in self._checks[name]
            )
            if wanted and name not in self._prepared and packing.host_has_room(demand):
                return name
        return ""

    def _settle(self, lane: Lane, answer: Done | None, packing: Packing) -> None:
        """`answer` is None if the lane has died, which costs the case in hand."""
        order, lane.order = lane.order, None
        if isinstance(order, Prepare) and answer:
            self._prepared[order.case] = answer.build_failure
        if isinstance(order, RunCase) and answer is None:
            for item in self._checks[order.case]:
                self._scribe.abandon(item.nodeid, f"the lane that ran this case ended: {lane.ending()}")
        if answer is None or isinstance(order, Vacate):
            packing.vacate(lane.number)
