"""What a report keeps of one measurement, and what a baseline keeps of a report."""

import math
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from enginegate.harness.speed.statistics import Estimate, SpeedChange, SpeedOutcome
from enginegate.harness.speed.workload import Workload, sign_of
from enginegate.plan.records import Record
from enginegate.plan.schema import FORMAT_VERSION, Version
from enginegate.plan.settings import Count, Positive


class Key(Record):
    """Timings compare only where all of this is equal."""

    case: str
    backend: str
    tool: Literal["enginegate", "trtllm-bench"] = "enginegate"
    gpu: str = ""
    gpus: Count = 0
    cpu: str
    cores: Count
    server: str = ""
    """The URL of one that was already running, on hardware that we cannot see."""
    workload: Workload

    def hardware(self) -> str:
        host = f"{self.gpus} x {self.gpu}, " * bool(self.gpus) + f"{self.cpu} ({self.cores} cores)"
        return f"{self.server} from {host}" if self.server else host


class Figure(Record):
    value: PositiveFloat
    error: NonNegativeFloat = 0.0
    """The standard error within the run, as a share of the value."""
    freedom: Positive = 1

    @classmethod
    def of(cls, found: Estimate) -> "Figure":
        return cls(value=float(f"{math.exp(found.mean):.6g}"), error=round(found.error, 6), freedom=found.freedom)

    def cost(self, metric: str) -> Estimate:
        return Estimate(sign_of(metric) * math.log(self.value), self.error, self.freedom)


class TimedRun(Record):
    measured: str
    """When, in UTC. It also tells one run from another."""
    commit: str = ""
    restarts: bool = False
    """The baseline is the last run with this set, and those after it."""
    figures: Annotated[dict[str, Figure], Field(min_length=1)]


class SpeedComparison(Record):
    """Each is a share by which the engine is worse than its baseline."""

    verdict: SpeedOutcome
    change: float
    low: float
    high: float

    @classmethod
    def of(cls, change: SpeedChange, tolerance: float) -> "SpeedComparison":
        mean, low, high = (round(math.expm1(min(log, 20)), 5) for log in (change.mean, change.low, change.high))
        return cls(verdict=change.word(tolerance), change=mean, low=low, high=high)

    def __str__(self) -> str:
        return f"{self.change:+.1%} ({self.low:+.1%} to {self.high:+.1%})"


class Measurement(Record):
    version: Version = FORMAT_VERSION
    key: Key
    run: TimedRun
    rounds: Count
    verdict: SpeedOutcome
    tolerance: PositiveFloat
    against: str = ""
    """The configuration that it was interleaved with, if it was."""
    comparisons: dict[str, SpeedComparison] = Field(default_factory=dict)
    missing: tuple[str, ...] = ()
    """What was not measured or not compared, and why."""
    disturbed: str = ""
    """Why the figures are not to be trusted."""
    history: tuple[TimedRun, ...] = ()
