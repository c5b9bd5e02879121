"""Runs pytest on a plan's suites, with the plugin that gives each test its cases and its fixtures."""

import contextlib
import functools
import inspect
import io
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import pytest

from enginegate.artifacts import fingerprint
from enginegate.artifacts.datasets import read_prompts
from enginegate.artifacts.imports import loose_modules
from enginegate.contract import Adapter, Prompt
from enginegate.errors import CheckFailed, GateError, InputError
from enginegate.harness import claims
from enginegate.harness.context import CaseContext, CheckRecord
from enginegate.harness.deferring import reference_for
from enginegate.harness.engine import EngineHandle
from enginegate.harness.reference import ReferenceHandle
from enginegate.harness.remote import engine_worker
from enginegate.harness.session import Session
from enginegate.harness.speed.gate import Speed
from enginegate.helpers import HelperFixtures
from enginegate.launch.suite_code import exits_refused
from enginegate.plan.case import Case
from enginegate.plan.clipping import clipped_to_end
from enginegate.plan.planner import Plan
from enginegate.plan.settings import Settings
from enginegate.run.enforcing import EnforcingPlugin

MARKERS = (
    "cases(where): run only on the cases for which `where(case)` is true",
    "in_worker: run on every rank of the engine's worker, where `engine` is the live engine",
)
# The user's pytest configuration and plugins must not change a verdict, or import torch into this process.
_ENVIRONMENT = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}
_OPTIONS = (
    *("-c", os.devnull, "-p", "no:cacheprovider", "--import-mode=importlib", "--strict-markers"),
    *("--capture=sys", "--tb=short", "--color=no", "--continue-on-collection-errors"),
)


class FixturePlugin:
    """Runs each test of a suite once for each of the suite's cases, and supplies the fixtures that suites use."""

    def __init__(self, session: Session, plan: Plan) -> None:
        self.session = session
        self.plan = plan
        self.context: CaseContext | None = None
        """Of the case in hand."""
        self.checked: set[str] = set()
        """The cases that some test applies to."""
        self.idle_tests: list[str] = []
        """Tests that apply to no case of this plan."""
        self.build_failure: GateError | None = None
        """Why the next case's build failed, if that was tried ahead of its turn."""
        self._began = time.time()
        self._modules_before = set(sys.modules)
        self._imported_in_workers: set[Path] = set()

    @pytest.fixture
    def case(self, request: pytest.FixtureRequest) -> Case:
        """The planned case: its id, model, shape and settings."""
        case: Case = request.param
        if self.context is None or self.context.case is not case:
            self.context = CaseContext(self.session, case)
            self.context.broken = self.build_failure
        if self.context.placement.skip:
            pytest.skip(self.context.placement.skip)
        self.context.begin_check()
        return case

    @pytest.fixture
    def settings(self, case: Case) -> Settings:
        return case.settings

    @pytest.fixture
    def engine(self, case: Case) -> EngineHandle:
        return EngineHandle(self._current())

    @pytest.fixture
    def reference(self, case: Case) -> ReferenceHandle:
        return reference_for(self._current())

    @pytest.fixture
    def adapters(self, case: Case) -> list[Adapter]:
        return self._current().artifacts.adapters

    @pytest.fixture
    def prompts(self, case: Case) -> tuple[Prompt, ...]:
        """The suite's own prompts, if it names a file of them."""
        if not case.prompts:
            return ()
        self._current().check.judged.add(claims.PROMPTS_TAKEN)
        return read_prompts(Path(case.prompts))

    @pytest.fixture
    def speed(self, case: Case) -> Speed:
        """Times the case's engine, and compares it with a stored baseline or with another configuration."""
        return Speed(self._current(), self.plan.suites[case.suite].parent)

    def pytest_configure(self, config: pytest.Config) -> None:
        config.pluginmanager.register(HelperFixtures())
        config.pluginmanager.register(EnforcingPlugin(lambda item: self.context if case_of(item) else None))
        for marker in MARKERS:
            config.addinivalue_line("markers", marker)

    def pytest_runtest_logstart(self) -> None:
        if self.context:  # a check that is skipped before its fixtures must not report the last one's figures
            self.context.check = CheckRecord()

    def pytest_unconfigure(self) -> None:
        """A later run in this process must load the modules anew, to run their present code and to know of them."""
        for name in loose_modules(self._modules_before):
            del sys.modules[name]

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "case" in metafunc.fixturenames:
            suite = self.suite_of(metafunc.definition.path)
            filters = [marker.kwargs["where"] for marker in metafunc.definition.iter_markers("cases")]
            cases = [case for case in self.plan.cases if case.suite == suite and all(f(case) for f in filters)]
            self.checked.update(case.id for case in cases)
            optional = any(marker.kwargs.get("optional") for marker in metafunc.definition.iter_markers("cases"))
            if not cases and not optional:
                self.idle_tests.append(metafunc.definition.nodeid)
            metafunc.parametrize("case", cases, ids=[case.id for case in cases], indirect=True)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        # -k matches substrings. In brackets, an id selects its own case and not the longer ids that contain it.
        if case := case_of(item):
            item.extra_keyword_matches.add(f"[{case.id}]")

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        # A case's tests run together, so its engine is loaded once. Cases of one layout share a worker, and those of
        # one model a reference, whatever their suite. Small models come first, for an early failure.
        def order(item: pytest.Item) -> tuple[object, ...]:
            if case := case_of(item):
                return case.settings.ranks, case.shape.parameters, case.model_name, case.settings.label(), case.id
            return (0,)

        # pytest keeps a skipped placeholder for a test that applies to no case.
        wanted = [item for item in items if case_of(item) or "case" not in getattr(item, "fixturenames", ())]
        items[:] = sorted(wanted, key=order)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        """Send an `in_worker` test to the ranks. pytest runs any other itself."""
        if not pyfuncitem.get_closest_marker("in_worker"):
            return None
        names = set(inspect.signature(pyfuncitem.function).parameters)
        if "engine" not in names or "reference" in names or pyfuncitem.cls:
            raise InputError("an in_worker test is a plain function that takes `engine`, and cannot take `reference`")
        fixtures = {name: pyfuncitem.funcargs[name] for name in names - {"engine"}}
        engine = EngineHandle(self._current())
        outcomes = engine.call(engine_worker.run_test, pyfuncitem.path, pyfuncitem.originalname, fixtures)
        engine.ranks()
        for rank, outcome in enumerate(outcomes):
            self._imported_in_workers |= outcome.imported
            print(outcome.printed, end="")
            if outcome.failure:
                raise CheckFailed(f"on rank {rank}:\n{outcome.failure}")
        for outcome in outcomes:
            if outcome.skipped:
                pytest.skip(outcome.skipped)
        return True

    @functools.cached_property
    def suites_root(self) -> Path:
        """The folder that holds the plan's suites."""
        return next(iter(self.plan.suites.values())).parent.resolve()

    def imported_modules(self) -> dict[str, str]:
        """The digest of each module that tests have loaded so far, and that no other fingerprint covers."""
        files = set(loose_modules(self._modules_before).values()) | self._imported_in_workers
        return fingerprint.imported(sorted(files - self._suite_files), self._began, self.session.store)

    @functools.cached_property
    def _suite_files(self) -> set[Path]:
        return set(fingerprint.suite_files(self.suites_root, self.session.store))

    def suite_of(self, path: Path) -> str:
        return next(name for name, folder in self.plan.suites.items() if path.is_relative_to(folder.resolve()))

    def _current(self) -> CaseContext:
        assert self.context is not None
        return self.context


def is_timed(item: pytest.Item) -> bool:
    return "speed" in getattr(item, "fixturenames", ())


def case_of(item: pytest.Item) -> Case | None:
    """The case that a test runs on, unless it takes none."""
    case = item.callspec.params.get("case") if hasattr(item, "callspec") else None
    return case if isinstance(case, Case) else None


def run_pytest(plan: Plan, plugins: Sequence[object], keyword: str | None) -> str | None:
    """Run pytest on a plan's suites, in this process. Returns why it stopped early, if it did."""
    folders = [str(folder.resolve()) for folder in plan.suites.values()]
    root = os.path.commonpath([folder.resolve().parent for folder in plan.suites.values()])
    options = [*_OPTIONS, f"--rootdir={root}", f"--confcutdir={root}"]
    if keyword:
        options += ["-k", keyword]
    said = io.StringIO()
    with mock.patch.dict(os.environ, _ENVIRONMENT), contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        try:
            with exits_refused():
                code = pytest.main([*options, *folders], plugins=list(plugins))
        except SystemExit as error:
            return f"the run stopped early: a suite's code called sys.exit({error.code!r})"
        finally:
            _forget([*folders, f"{root}/conftest.py"])
    if code == pytest.ExitCode.USAGE_ERROR:
        raise InputError(said.getvalue().rpartition("ERROR: ")[2].strip())
    if code in (pytest.ExitCode.INTERNAL_ERROR, pytest.ExitCode.INTERRUPTED):
        return f"the run stopped early:\n{clipped_to_end(said.getvalue(), 4000)}"
    return None


def _forget(places: Sequence[str]) -> None:
    """Unload the suites' modules. pytest would take a later run's file of the same name for one of them."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.startswith(tuple(places)) and any(map(Path(file).is_relative_to, places)):
            del sys.modules[name]
