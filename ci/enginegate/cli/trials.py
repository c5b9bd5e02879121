"""`enginegate repro --minimize`: runs one check again and again on warm workers, with less and less changed."""

import contextlib
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from enginegate.backends import BackendSpec
from enginegate.cli.under_pytest import run_pytest
from enginegate.errors import SetupError
from enginegate.harness.session import Session
from enginegate.plan.case import Case
from enginegate.plan.planner import Plan
from enginegate.plan.settings import Settings
from enginegate.plugin import GatePlugin
from enginegate.recorder import Recorder
from enginegate.report.journal import Journal
from enginegate.report.model import Result
from enginegate.report.runs import RunRecord
from enginegate.report.terminal import Terminal
from enginegate.scribe import Scribe
from enginegate.waiving import Waiving


def varied(case: Case, settings: Settings, max_prompt: int | None) -> Case:
    before, label, after = case.id.rpartition(case.settings.label())
    name = before + settings.label() + after if label else case.id
    return replace(case, id=name + f"-prompts{max_prompt}" * bool(max_prompt), settings=settings, max_prompt=max_prompt)


def obstacle(case: Case, backend: BackendSpec) -> str | None:
    return case.shape.impossible(case.settings) or backend.unsupported(case.shape, case.settings)


class Trials:
    def __init__(self, session: Session, plan: Plan, failed: Result, terminal: Terminal) -> None:
        self._session, self._plan, self._failed, self._terminal = session, plan, failed, terminal
        self._wanted = failed.name

    def __call__(self, settings: Settings, max_prompt: int | None) -> bool | None:
        (original,) = self._plan.cases
        case = varied(original, settings, max_prompt)
        if obstacle(case, self._session.backend):
            return None
        self._wanted = self._failed.name.replace(original.id, case.id)
        gates = GatePlugin(self._session, replace(self._plan, cases=[case]))
        with tempfile.TemporaryDirectory() as folder, contextlib.closing(Journal(Path(folder))) as journal:
            journal.begin(RunRecord(id="trial"), {}, resume=False)
            unwaived = Waiving(None, self._session.backend.name, self._session.machine)
            recorder = Recorder(gates, Scribe(journal, self._terminal), lambda _: "", unwaived)
            if run_pytest(gates.plan, [self, gates, recorder], None):
                raise SetupError("the search was interrupted.")
        for result in journal.ledger.results(None):
            if result.outcome in ("passed", "failed"):
                # Another gate's failure is another defect, or comes from cutting a probe short.
                before, now = _failed_gates(self._failed), _failed_gates(result)
                return result.outcome == "failed" and (bool(before & now) or before == now)
        return None

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        module = self._failed.classname.rpartition(".")[2]
        items[:] = [item for item in items if item.name == self._wanted and item.path.stem == module]


def _failed_gates(result: Result) -> set[str]:
    return {finding["gate"] for finding in result.facts.get("findings", ()) if finding["outcome"] == "failed"}
