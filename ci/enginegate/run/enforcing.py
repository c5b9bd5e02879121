"""The pytest plugin that refuses a test that tested nothing: its body never ran, or nothing judged what it sent."""

import ast
import functools
import inspect
import re
import unittest
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import pytest

from enginegate.errors import CheckFailed, GateError, Inconclusive, Unsupported
from enginegate.gates.probing import Run
from enginegate.gates.verdict import Verdict
from enginegate.harness.context import Answers, CaseContext
from enginegate.harness.deferring import reference_for
from enginegate.harness.pending import NotDeferrable, PendingVerdict
from enginegate.launch.suite_code import exits_refused, require_ran

_Report = pytest.CollectReport
_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef


class EnforcingPlugin:
    """Each hook closes one way in which a test could pass without having tested."""

    def __init__(self, context_of: Callable[[pytest.Item], CaseContext | None]) -> None:
        """`context_of` gives the case that a running test has, if it takes one."""
        self._context_of = context_of

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, _Report, _Report]:
        """Report as an error each test that a file defines and that pytest would pass over in silence."""
        report = yield
        if isinstance(collector, pytest.Module) and report.passed:
            tree = ast.parse(collector.path.read_bytes())
            for name, why in _lost_tests(tree.body):
                _report_lost(collector, f"{collector.nodeid}::{name}", why)
        is_empty = report.passed and not report.result
        if isinstance(collector, pytest.Class) and is_empty and _has_tests_and_a_constructor(collector.obj):
            why = "pytest runs no test of a class that has a constructor. Use a fixture in its place."
            _report_lost(collector, collector.nodeid, why)
        return report

    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> None:
        """Look at what the test's function returns when pytest, next, calls it."""
        test = pyfuncitem.obj

        @functools.wraps(test)
        def run_whole(**fixtures: Any) -> None:
            require_ran(test(**fixtures))

        pyfuncitem.obj = run_whole

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        _require_plain_method(item)
        context = self._context_of(item)
        verdicts = context.check.verdicts if context else []
        try:
            with exits_refused() as tried_to_exit:
                yield
        except (pytest.skip.Exception, Unsupported):
            _require(verdict for verdict in _settled(verdicts) if verdict.outcome == "failed")
            raise
        except NotDeferrable:
            verdicts[:] = _settled(verdicts)  # the test may have expected any of the others to fail
            raise
        except pytest.fail.Exception as failure:
            if _settled(verdicts) == verdicts or not _expected_a_verdict_to_fail(failure):
                raise
            verdicts[:] = _settled(verdicts)
            raise NotDeferrable.because("expects a verdict to fail") from None
        _require(verdicts)
        if tried_to_exit:
            raise GateError(tried_to_exit[0])
        if context is None:
            return
        _require_judged(context)
        _require_refusals_seen(context.check.refused)
        _require_reached(context.check.runs)
        takes_an_engine = {"engine", "reference"} & set(getattr(item, "fixturenames", ()))
        if takes_an_engine and not verdicts and not context.session.pool.used:
            raise Inconclusive(
                "the test returned without using its engine or the reference. To leave a case out, skip it."
            )


def _require(verdicts: Iterable[Verdict]) -> None:
    """Require every verdict that the test left unrequired."""
    for verdict in verdicts:
        if not verdict.required:
            verdict.require()


def _settled(verdicts: Iterable[Verdict]) -> list[Verdict]:
    """Without those that a recording run leaves to `enginegate judge`."""
    return [verdict for verdict in verdicts if not isinstance(verdict, PendingVerdict)]


def _expected_a_verdict_to_fail(failure: BaseException) -> bool:
    """Whether `pytest.raises` waited in vain for an error that `Verdict.require` can raise."""
    raised = {kind.__name__ for kind in (*CheckFailed.__mro__, Inconclusive)}
    words = re.findall(r"\w+", str(failure))
    return words[:3] == ["DID", "NOT", "RAISE"] and bool(raised & set(words))


def _require_judged(context: CaseContext) -> None:
    """A test must judge its last run. One before that may only prepare the engine, and is judged here for it."""
    runs = context.check.runs
    if runs and not runs[-1].judged:
        raise Inconclusive(
            f"the test sent the probe '{', '.join(runs[-1].probes)}', and nothing judged the answers. Give the run to "
            "`reference.judge`, or send requests that you judge yourself with `engine.generate`."
        )
    for run in runs:
        if run.judged:
            continue
        verdict = reference_for(context).judge(run)
        if isinstance(verdict, PendingVerdict):
            continue  # since nothing requires it, it will count only if it fails
        if verdict.outcome == "failed":
            verdict.require()
        context.check.verdicts.remove(verdict)  # the test is not about this run, so only a wrong answer counts


def _require_reached(runs: Sequence[Run]) -> None:
    """A check whose every probe missed what it is named for has found nothing wrong, but is no pass."""
    if runs and all(probe in run.missed for run in runs for probe in run.probes):
        missed = dict.fromkeys(what for run in runs for what in run.missed.values())
        raise Unsupported(f"its answers were right, but it missed what it is for: {'; '.join(missed)}")


def _require_refusals_seen(batches: Iterable[Answers]) -> None:
    """A test may expect a refusal, but not without looking at it."""
    for answers in batches:
        if not answers.were_read:
            raise Inconclusive(
                f"the engine refused a request, and the test never looked at the answers: {answers.refusal}"
            )


def _require_plain_method(item: pytest.Item) -> None:
    """unittest calls a test by itself, and takes a coroutine or a generator for a pass."""
    test_case = getattr(item, "instance", None)
    if not isinstance(item, pytest.Function) or not isinstance(test_case, unittest.TestCase):
        return
    if inspect.iscoroutinefunction(item.obj) and isinstance(test_case, unittest.IsolatedAsyncioTestCase):
        return
    kinds = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(is_kind(item.obj) for is_kind in kinds):
        require_ran(item.obj())


def _report_lost(collector: pytest.Collector, name: str, why: str) -> None:
    collector.ihook.pytest_collectreport(report=_Report(f"{name} (never run)", "failed", why, []))


def _has_tests_and_a_constructor(test_class: type) -> bool:
    """A constructor may also be inherited, or be written by a decorator such as `dataclass`."""
    has_tests = getattr(test_class, "__test__", True) and any(name.startswith("test") for name in dir(test_class))
    constructors = ("__init__", "__new__")
    return has_tests and any(getattr(test_class, name) is not getattr(object, name) for name in constructors)


def _lost_tests(body: Sequence[ast.stmt]) -> Iterator[tuple[str, str]]:
    """The name of each test in a module or a class that cannot run, and why."""
    for name, times in Counter(_test_names(body)).items():
        if times > 1:
            yield name, f"{name} is defined {times} times, and only the last one runs. Give each a name of its own."
    for statement in body:
        if not isinstance(statement, ast.ClassDef) or not statement.name.startswith("Test"):
            continue
        for name, why in _lost_tests(statement.body):
            yield f"{statement.name}::{name}", why


def _test_names(body: Sequence[ast.stmt]) -> Iterator[str]:
    """The name of each statement that defines a test."""
    for statement in body:
        if isinstance(statement, _FUNCTIONS | ast.ClassDef):
            if statement.name.startswith(("test", "Test")):
                yield statement.name
        elif isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Call):
            target = statement.targets[0]
            # `test_x = mark(test_x)` keeps the earlier one.
            used = {node.id for node in ast.walk(statement.value) if isinstance(node, ast.Name)}
            if isinstance(target, ast.Name) and target.id.startswith("test_") and target.id not in used:
                yield target.id
