"""Decides which case a lane takes next, and on which GPUs. It starts nothing."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from enginegate.plan.case import Case
from enginegate.plan.machine import Gpu, Machine
from enginegate.plan.placement import Placement

WHOLE_GPU = math.inf
_CASES_A_LANE = 8
"""Where cores are few, a lane has to run about this many small cases to pay for starting its workers."""
_SPARE_CORES_A_LANE = 4
_LANES_A_GPU = 4
"""Processes take turns on a GPU, so more would only wait."""
_USABLE = 0.85
"""The share of memory that is booked, since the demands are only estimates."""


@dataclass(frozen=True)
class Demand:
    """What a case is expected to take."""

    case: Case
    gpus: int
    gpu_gb: float
    """On each of them."""
    host_gb: float

    @property
    def cores(self) -> int:
        """Ranks that wait for each other spin. Those on GPUs wait there."""
        return 1 if self.gpus else self.case.settings.ranks


@dataclass(frozen=True)
class Booking:
    """The GPUs and the memory that are set apart for a lane's case."""

    demand: Demand
    placement: Placement
    gpu_gb: float
    host_gb: float
    """Both allow for the lane's last case, whose models go only as this one's arrive."""


def lanes_worth_starting(cases: int, gpus: int, cores: int) -> int:
    """How many lanes pay for their start. `gpus` counts those that the cases would use."""
    wanted = max(cases // _CASES_A_LANE, cores // _SPARE_CORES_A_LANE)
    most = min(cases, cores)
    if gpus:
        wanted = max(wanted, gpus, 2)  # with one GPU, a second lane builds while the first runs
        most = min(most, gpus * _LANES_A_GPU)
    return max(1, min(wanted, most))


class Packing:
    """The waiting cases, and what each lane has booked."""

    def __init__(
        self,
        demands: Sequence[Demand],
        machine: Machine,
        place: Callable[[Case, Machine], Placement],
        *,
        cores: int,
        host_gb: float,
        occupied_gb: Mapping[str, float],
    ) -> None:
        """Every demand must fit `machine` when it is alone there. Earlier ones go first."""
        self.waiting = list(demands)
        self._machine = machine
        self._place = place
        self._cores = cores
        self._host_gb = host_gb * _USABLE
        self._room = {gpu: gpu.memory_gb * _USABLE - occupied_gb.get(gpu.uuid, 0) for gpu in machine.gpus}
        self._booked: dict[int, Booking] = {}
        """A lane's workers keep their models after a case, so its booking lasts until its next, or `vacate`."""

    def book(self, lane: int, not_yet: Collection[str] = ()) -> Booking | None:
        """Give a lane the best of the waiting cases that fit beside the other lanes', but none in `not_yet`."""
        others = [booking for number, booking in self._booked.items() if number != lane]
        last = self._booked.get(lane)
        for demand in self._by_preference(last, others):
            if demand.case.id not in not_yet and (booking := self._fit(demand, last, others)):
                self.waiting = [other for other in self.waiting if other is not demand]
                self._booked[lane] = booking
                return booking
        return None

    def holds(self, lane: int) -> bool:
        return lane in self._booked

    def vacate(self, lane: int) -> None:
        self._booked.pop(lane, None)

    def host_has_room(self, demand: Demand) -> bool:
        return demand.host_gb + sum(booking.host_gb for booking in self._booked.values()) <= self._host_gb

    def _by_preference(self, last: Booking | None, others: Sequence[Booking]) -> list[Demand]:
        """Another layout costs new workers, and another model a new reference. A model is best left to one lane."""
        taken = {booking.demand.case.model_name for booking in others}

        def cost(demand: Demand) -> tuple[bool, bool, bool]:
            case = demand.case
            same_model = last is not None and case.model_name == last.demand.case.model_name
            other_layout = last is not None and case.settings.ranks != last.demand.case.settings.ranks
            return other_layout, not same_model, not same_model and case.model_name in taken

        return sorted(self.waiting, key=cost)

    def _fit(self, demand: Demand, last: Booking | None, others: Sequence[Booking]) -> Booking | None:
        """What is too large for the host or for a GPU has it to itself."""
        before = last.demand if last else demand
        gpu_gb = max(demand.gpu_gb, before.gpu_gb)
        host_gb = max(demand.host_gb, before.host_gb)
        spinning = demand.cores > 1 and demand.cores + sum(other.demand.cores for other in others) > self._cores
        if others and (spinning or host_gb + sum(other.host_gb for other in others) > self._host_gb):
            return None

        def load(gpu: Gpu) -> float:
            return sum(other.gpu_gb for other in others if gpu in other.placement.gpus)

        own = last.placement.gpus if last else ()
        free = [gpu for gpu in self._machine.gpus if not load(gpu) or load(gpu) + gpu_gb <= self._room[gpu]]
        if len(free) < demand.gpus:
            return None
        free.sort(key=lambda gpu: (own.index(gpu) if gpu in own else len(own), load(gpu)))
        placement = self._place(demand.case, replace(self._machine, gpus=tuple(free)))
        # A lane leaves a GPU only through `vacate`, once its workers there have ended.
        fits = len(set(placement.gpus)) == demand.gpus and set(own) <= set(placement.gpus)
        return Booking(demand, placement, gpu_gb, host_gb) if fits else None
