"""The test module behind `enginegate repro`, for a case whose engine died."""

from enginegate.harness.engine import EngineHandle
from enginegate.harness.in_flight import InFlight
from enginegate.tools.repro.replay import replay


def test_requests_in_flight(engine: EngineHandle, in_flight: InFlight) -> None:
    replay(engine.context, in_flight)
