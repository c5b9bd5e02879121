"""The pytest plugin that hands cases to lanes. What cannot run beside others is left to pytest's own loop."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any

import pytest

from enginegate.errors import GateError
from enginegate.harness.gpus import has_shared_memory
from enginegate.launch.slurm.srun import Allocation
from enginegate.plan.case import Case
from enginegate.plan.machine import Gpu, Machine
from enginegate.plan.placement import Placement
from enginegate.run import reconcile
from enginegate.run.parallel import host
from enginegate.run.parallel.lane import Done, Prepare, RunCase, Vacate, serve
from enginegate.run.parallel.packing import Demand, Packing, lanes_worth_starting
from enginegate.run.parallel.pool import Lane, LanePool
from enginegate.run.plugin import FixturePlugin, case_of, is_timed
from enginegate.run.recording import ResultSink, ResultsPlugin

_PREPARED_AHEAD = 2
"""How many of the waiting cases may be fetched and built before their turn."""


class Dispatcher:
    """The pytest plugin that runs cases side by side. Without `jobs`, it takes only the suites that allow that."""

    def __init__(self, fixtures: FixturePlugin, results: ResultsPlugin, sink: ResultSink, jobs: int) -> None:
        self._fixtures = fixtures
        self._results = results
        self._sink = sink
        self._jobs = jobs
        self._checks: dict[str, list[pytest.Item]] = {}
        self._prepared: dict[str, GateError | None] = {}
        """For each case that was prepared ahead, why its build failed, if it did."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, Any]:
        for item in session.items:
            if case := case_of(item):
                self._checks.setdefault(case.id, []).append(item)
        done = self._run_side_by_side()
        session.items[:] = [item for item in session.items if getattr(case_of(item), "id", None) not in done]
        return (yield)

    def _run_side_by_side(self) -> set[str]:
        """Run the cases for which lanes pay, and return their ids."""
        session = self._fixtures.session
        demands = self._demands([case for items in self._checks.values() if (case := self._if_parallel(items))])
        if self._lanes(demands, len(session.machine.gpus)) <= 1:
            return set()
        usable = [gpu for gpu in session.machine.gpus if any(self._takes(demand, gpu) for demand in demands)]
        machine = session.take_free_gpus(usable, most=sum(demand.gpus for demand in demands))
        demands = [demand for demand in demands if len(set(self._place(demand.case, machine).gpus)) == demand.gpus]
        count = self._lanes(demands, len(machine.gpus))
        done = set()
        if count > 1:
            self._run(demands, machine, count)
            done = {demand.case.id for demand in demands}
        session.leases.keep_only(())
        return done

    def _if_parallel(self, items: Sequence[pytest.Item]) -> Case | None:
        """The case of some checks, if it may run beside others."""
        session = self._fixtures.session
        case = case_of(items[0])
        assert case is not None
        # A server is one for all cases, a timing needs the host to itself, and Slurm places ranks on its own.
        alone = case.server or any(map(is_timed, items)) or isinstance(session.machine, Allocation)
        allowed = self._jobs or case.suite in self._fixtures.plan.parallel
        return case if allowed and not alone else None

    def _demands(self, cases: Sequence[Case]) -> list[Demand]:
        session = self._fixtures.session
        placed = [(case, self._place(case, session.machine)) for case in cases]
        return [
            host.demand_of(case, placement, session)
            for case, placement in placed
            if not placement.skip and (len(set(placement.gpus)) < 2 or has_shared_memory())
        ]

    def _place(self, case: Case, machine: Machine) -> Placement:
        return self._fixtures.session.backend.place(case, machine, self._fixtures.session.share_gpu)

    def _takes(self, demand: Demand, gpu: Gpu) -> bool:
        """Whether a case can run on GPUs of this kind."""
        alike = replace(self._fixtures.session.machine, gpus=(gpu,) * demand.gpus)
        return bool(self._place(demand.case, alike).gpus)

    def _lanes(self, demands: Sequence[Demand], gpus: int) -> int:
        if self._jobs:
            return min(self._jobs, len(demands))
        gpus_in_use = gpus if any(demand.gpus for demand in demands) else 0
        return lanes_worth_starting(len(demands), gpus_in_use, host.cores())

    def _run(self, demands: Sequence[Demand], machine: Machine, count: int) -> None:
        session = self._fixtures.session
        cores = host.cores()
        packing = Packing(
            demands, machine, self._place, cores=cores, host_gb=host.memory_gb(), occupied_gb=session.occupied_gb
        )
        at_once = count if session.backend.shares_gpus() or not machine.gpus else min(count, len(machine.gpus))
        share = max(1, cores // at_once)
        self._sink.say(f"{len(demands)} cases run side by side, in up to {count} lanes", "dim")
        with LanePool(
            count,
            lambda link, number: serve(link, number, share, self._fixtures, self._results, self._checks),
            self._sink,
        ) as lanes:
            while self._give_orders(lanes, packing):
                lane, answer = lanes.next_answer()
                self._settle(lane, answer, packing)
                if answer is None:
                    lanes.dismiss(lane)
            for lane in lanes.started():
                reconcile.left_running(self._sink.journal, lane.leftovers(), lane.checks)

    def _give_orders(self, lanes: LanePool, packing: Packing) -> bool:
        """Give each idle lane its next order. Returns whether any lane is now at work."""
        for lane in sorted(lanes.idle(), key=lambda lane: (not packing.holds(lane.number), not lane.pid)):
            preparing = {other.order.case for other in lanes.started() if isinstance(other.order, Prepare)}
            if booking := packing.book(lane.number, not_yet=preparing):
                name = booking.demand.case.id
                lanes.order(lane, RunCase(name, booking.placement, self._prepared.get(name)))
            elif (packing.holds(lane.number) and not preparing) or (lane.warm and not packing.waiting):
                lanes.order(lane, Vacate())
            elif not packing.holds(lane.number) and not preparing and (name := self._to_prepare(packing)):
                self._prepared[name] = None
                lanes.order(lane, Prepare(name))
        return any(lane.order for lane in lanes.started())

    def _to_prepare(self, packing: Packing) -> str:
        """The id of a waiting case whose build is worth starting now, or an empty one."""
        for demand in packing.waiting[:_PREPARED_AHEAD]:
            name = demand.case.id
            wanted = any(
                "engine" in getattr(item, "fixturenames", ()) and not self._results.is_waived_away(item)
                for item in self._checks[name]
            )
            if wanted and name not in self._prepared and packing.host_has_room(demand):
                return name
        return ""

    def _settle(self, lane: Lane, answer: Done | None, packing: Packing) -> None:
        """Take a lane's answer to its order. It is None if the lane has died, which costs the case in hand."""
        order = lane.order
        lane.order = None
        if isinstance(order, Prepare) and answer:
            self._prepared[order.case] = answer.build_failure
        if isinstance(order, RunCase) and answer is None:
            for item in self._checks[order.case]:
                self._sink.abandon(item.nodeid, f"the lane that ran this case ended: {lane.ending()}")
        if answer is None or isinstance(order, Vacate):
            packing.vacate(lane.number)
