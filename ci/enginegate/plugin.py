"""The pytest plugin behind `run` and `check`: gives each test its suite's cases and records the results."""

import inspect
from collections.abc import Callable, Generator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pytest

from enginegate.contract import Adapter, Prompt
from enginegate.data.records import read_prompts
from enginegate.errors import CheckFailed, GateError, InputError, Unsupported
from enginegate.harness.context import CaseContext
from enginegate.harness.engine import EngineHandle
from enginegate.harness.reference import ReferenceHandle
from enginegate.harness.session import Session
from enginegate.helpers import HelperFixtures
from enginegate.plan.case import Case
from enginegate.plan.planner import Plan
from enginegate.plan.settings import Settings
from enginegate.report.model import Outcome, Result, problem
from enginegate.report.terminal import Terminal

MARKERS = (
    "cases(where): run only on the cases for which `where(case)` is true",
    "in_worker: run on every rank of the engine's worker, where `engine` is the live engine",
)


class GatePlugin:
    def __init__(self, session: Session, plan: Plan, terminal: Terminal, repeat: Callable[[Case], str]) -> None:
        self._session, self._plan, self._terminal, self._repeat = session, plan, terminal, repeat
        self._context: CaseContext | None = None
        self._pending: dict[str, Result] = {}
        """Selected tests that have not finished."""
        self.results: list[Result] = []
        self.checked: set[str] = set()
        """The cases that some test applies to."""
        self.unexercised: dict[str, list[str]] = {}
        self.bad_input = False

    @pytest.fixture
    def case(self, request: pytest.FixtureRequest) -> Case:
        """The planned case: its id, model, shape and settings."""
        case: Case = request.param
        if self._context is None or self._context.case is not case:
            self._context = CaseContext(self._session, case)
        if self._context.placement.skip:
            pytest.skip(self._context.placement.skip)
        self._context.begin_check()
        return case

    @pytest.fixture
    def settings(self, case: Case) -> Settings:
        return case.settings

    @pytest.fixture
    def engine(self, case: Case) -> EngineHandle:
        return EngineHandle(self._current())

    @pytest.fixture
    def reference(self, case: Case) -> ReferenceHandle:
        return ReferenceHandle(self._current())

    @pytest.fixture
    def adapters(self, case: Case) -> list[Adapter]:
        return self._current().artifacts.adapters

    @pytest.fixture
    def prompts(self, case: Case) -> tuple[Prompt, ...]:
        """The suite's own prompts, if it names a file of them."""
        return read_prompts(Path(case.prompts)) if case.prompts else ()

    def pytest_configure(self, config: pytest.Config) -> None:
        config.pluginmanager.register(HelperFixtures())
        for marker in MARKERS:
            config.addinivalue_line("markers", marker)

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "case" in metafunc.fixturenames:
            suite = self._suite_of(metafunc.definition.path)
            filters = [marker.kwargs["where"] for marker in metafunc.definition.iter_markers("cases")]
            cases = [case for case in self._plan.cases if case.suite == suite and all(f(case) for f in filters)]
            self.checked.update(case.id for case in cases)
            metafunc.parametrize("case", cases, ids=[case.id for case in cases], indirect=True)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        # -k matches substrings. In brackets, an id selects its own case and not the longer ids that contain it.
        if case := _case_of(item):
            item.extra_keyword_matches.add(f"[{case.id}]")

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        # A case's tests run together, so its engine is loaded once; cases of one layout share a worker.
        def order(item: pytest.Item) -> tuple[int, str]:
            case = _case_of(item)
            return (case.settings.ranks, case.id) if case else (0, "")

        # pytest keeps a skipped placeholder for a test that applies to no case.
        wanted = [item for item in items if _case_of(item) or "case" not in getattr(item, "fixturenames", ())]
        items[:] = sorted(wanted, key=order)
        self._pending = {item.nodeid: self._blank_result(item) for item in items}
        self._terminal.begin(len(items))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            suite = next((name for name in self._plan.suites if name in Path(report.fspath).parts), "collection")
            self.results.append(problem(suite, report.nodeid, report.longreprtext))
            self.bad_input = True

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._terminal.running(item.name)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        if not pyfuncitem.get_closest_marker("in_worker"):
            return None
        names = set(inspect.signature(pyfuncitem.function).parameters)
        if "engine" not in names or "reference" in names or pyfuncitem.cls:
            raise InputError("an in_worker test is a plain function that takes `engine`, and cannot take `reference`")
        fixtures = {name: pyfuncitem.funcargs[name] for name in names - {"engine"}}
        engine = EngineHandle(self._current())
        answers = engine.call("run_test", pyfuncitem.path, pyfuncitem.originalname, fixtures)
        engine.ranks()
        for rank, (failure, printed) in enumerate(answers):
            print(printed, end="")
            if failure:
                raise CheckFailed(f"on rank {rank}:\n{failure}")
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        yield
        for verdict in self._current().verdicts if _case_of(item) else ():
            if not verdict.looked_at:
                verdict.require()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        result = self._pending[item.nodeid]
        result = replace(result, seconds=result.seconds + report.duration)
        if result.outcome == "passed" and not report.passed:
            outcome, message = self._explain(report, call)
            result = replace(result, outcome=outcome, message=message)
        self._pending[item.nodeid] = result
        if call.when == "teardown":
            del self._pending[item.nodeid]
            self.results.append(self._with_facts(result, item, report.capstdout))
            self._terminal.finished(self.results[-1])
        return report

    def unfinished(self) -> list[Result]:
        message = "the run was interrupted before this check finished"
        return [replace(result, outcome="errored", message=message) for result in self._pending.values()]

    def _explain(self, report: pytest.TestReport, call: pytest.CallInfo[None]) -> tuple[Outcome, str]:
        error = call.excinfo.value if call.excinfo else None
        if report.skipped:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"
            return "skipped", reason.removeprefix("Skipped: ")
        if isinstance(error, Unsupported):
            return "skipped", str(error)
        self.bad_input |= isinstance(error, InputError)
        if isinstance(error, GateError):
            return ("failed" if isinstance(error, CheckFailed) else "errored"), str(error)
        # Any other exception is a mistake in a test or in enginegate, and says nothing about the engine.
        wrong = call.when == "call" and (error is None or isinstance(error, AssertionError | pytest.fail.Exception))
        return ("failed" if wrong else "errored"), report.longreprtext

    def _blank_result(self, item: pytest.Item) -> Result:
        suite = self._suite_of(item.path)
        return Result(suite=suite, classname=f"{suite}.{item.path.stem}", name=item.name, outcome="passed")

    def _with_facts(self, result: Result, item: pytest.Item, printed: str) -> Result:
        case = _case_of(item)
        if case is None:
            return replace(result, output=printed)
        facts: dict[str, Any] = {
            "case": case.id,
            "backend": self._session.backend.name,
            "repeat": self._repeat(case),
        }
        lines = [printed]
        if self._context and self._context.case is case and result.outcome != "skipped":
            ranks, self.unexercised[case.id] = self._context.ranks, self._context.unexercised()
            findings = [finding for verdict in self._context.verdicts for finding in verdict.findings]
            facts["device"] = ranks[0].device if ranks else None
            facts["emulated"] = sorted({what for rank in ranks for what in rank.emulated})
            facts["reference_dtype"] = (case.reference or case.model).reference_dtype
            facts["engine_seconds"] = round(self._context.engine_seconds, 4)
            facts["generated_tokens"] = self._context.generated_tokens
            facts["findings"] = [asdict(finding) for finding in findings]
            lines += map(str, findings)
        return replace(result, output="\n".join(filter(None, lines)), facts=facts)

    def _suite_of(self, path: Path) -> str:
        return next(name for name, folder in self._plan.suites.items() if path.is_relative_to(folder.resolve()))

    def _current(self) -> CaseContext:
        assert self._context is not None
        return self._context


def _case_of(item: pytest.Item) -> Case | None:
    case = item.callspec.params.get("case") if hasattr(item, "callspec") else None
    return case if isinstance(case, Case) else None
