"""What the controller asks of a lane. The lane answers with calls for the scribe, and then `Done`."""

from dataclasses import dataclass

from enginegate.plan.placement import Placement


@dataclass(frozen=True)
class RunCase:
    case: str
    placement: Placement
    build_failure: str | None


@dataclass(frozen=True)
class Prepare:
    """Do what a waiting case needs that takes no GPU."""

    case: str


@dataclass(frozen=True)
class Vacate:
    """End the workers."""


@dataclass(frozen=True)
class Done:
    build_failure: str | None = None


Order = RunCase | Prepare | Vacate
