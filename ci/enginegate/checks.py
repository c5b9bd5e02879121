"""For suites: the checks of `enginegate check`, as tests.

test_generation = checks.standard("ragged_batch")
test_trigger = checks.triggers(where=lambda case: case.tier != "smoke")
"""

from collections.abc import Callable

import pytest

from enginegate.errors import InputError, unknown
from enginegate.harness.checks import CHECKS, DIRECTION_CHECK, TRIGGER_CHECKS, Check
from enginegate.harness.engine import EngineHandle
from enginegate.harness.reference import ReferenceHandle
from enginegate.plan.case import Case

__all__ = ["every", "standard", "triggers"]


def standard(
    name: str, *, where: Callable[[Case], object] = lambda case: True, optional: bool = False
) -> Callable[..., None]:
    """A test that runs one standard check, on the cases that it applies to and that `where` accepts.

    A test that applies to no case is listed as not tested, unless it is `optional`.
    """
    by_name = {check.name: check for check in CHECKS}
    if name not in by_name:
        raise InputError(unknown("standard check", name, by_name))
    check = by_name[name]

    @pytest.mark.cases(where=lambda case: check.applies(case) and where(case), optional=optional)
    def test(engine: EngineHandle, reference: ReferenceHandle) -> None:
        check.judge(engine, reference).require()

    return test


def every(*, triggers_where: Callable[[Case], object] = lambda case: True) -> dict[str, Callable[..., None]]:
    """A test for each standard check, under its name, for `globals().update`. Each runs where it applies.

    `triggers_where` narrows those that `triggers` would make, and `direction`, which needs their tokens.
    """
    tests = {}
    for check in CHECKS:
        where = triggers_where if check in (*TRIGGER_CHECKS, DIRECTION_CHECK) else lambda case: True
        # Nobody asked for this check by name, so it is no gap if it applies to no case.
        tests[f"test_{check.name}"] = standard(check.name, where=where, optional=True)
    return tests


def triggers(*, where: Callable[[Case], object] = lambda case: True) -> Callable[..., None]:
    """A test for each probe that aims at a known kind of defect, on the cases that `where` accepts."""

    @pytest.mark.cases(where=where)
    @pytest.mark.parametrize("check", TRIGGER_CHECKS, ids=lambda check: check.name)
    def test(engine: EngineHandle, reference: ReferenceHandle, check: Check) -> None:
        check.judge(engine, reference).require()

    return test
