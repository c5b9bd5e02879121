"""The test module behind `enginegate check`."""

import pytest

from enginegate.contract import Adapter
from enginegate.harness.checks import CHECKS, Check
from enginegate.harness.engine import EngineHandle
from enginegate.harness.reference import ReferenceHandle


def _test_of(check: Check) -> object:
    @pytest.mark.cases(where=check.applies)
    def test(engine: EngineHandle, reference: ReferenceHandle, adapters: list[Adapter]) -> None:
        check.judge(engine, reference, adapters).require()

    return test


globals().update({f"test_{check.name}": _test_of(check) for check in CHECKS})
