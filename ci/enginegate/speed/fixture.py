"""The pytest plugin that supplies `speed`."""

from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from enginegate.harness.context import CaseContext
from enginegate.plan.case import Case
from enginegate.speed.gate import Speed


class SpeedFixture:
    def __init__(self, context: Callable[[], CaseContext], folder_of: Callable[[Case], Path]) -> None:
        self._context, self._folder_of = context, folder_of

    @pytest.fixture
    def speed(self, case: Case, request: pytest.FixtureRequest) -> Iterator[Speed]:
        """Times the case's engine, and compares it with a stored baseline or with another configuration."""
        yield (speed := Speed(self._context(), self._folder_of(case).parent))
        if speed.measurements:
            request.node.user_properties.append(("speed", [one.model_dump(mode="json") for one in speed.measurements]))
