"""Turns each test into a result, and sends the results to the journal and the terminal."""

import time
from collections.abc import Callable, Generator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Protocol

import pytest

from enginegate.errors import CheckFailed, GateError, InputError, NotRun, Unsupported
from enginegate.plan.case import Case
from enginegate.plan.machine import used_memory_gb
from enginegate.report.journal import Journal
from enginegate.report.results import Outcome, Result, problem
from enginegate.report.terminal import Terminal
from enginegate.run.plugin import GatePlugin, case_of
from enginegate.run.waivers.applying import Waivers


class Listener(Protocol):
    def start(self, check: str, at: float) -> None: ...

    def finish(self, check: str, result: Result, bad_input: bool) -> None: ...


class ResultSink:
    def __init__(self, journal: Journal, terminal: Terminal) -> None:
        self.journal, self.terminal = journal, terminal
        self.bad_input = False
        """Some error was the user's own."""

    def start(self, check: str, at: float) -> None:
        self.journal.start(check, at)
        self.terminal.running(self.journal.ledger.planned[check].name)

    def finish(self, check: str, result: Result, bad_input: bool = False) -> None:
        self.bad_input |= bad_input
        self.journal.finish(check, [result])
        for earlier in result.facts.get("retries", ()):
            self.say(f"retried {result.name} after: {earlier.splitlines()[0]}", "yellow")
        self.terminal.finished(result)

    def abandon(self, check: str, why: str) -> None:
        """Make it an error, unless it has finished."""
        ledger = self.journal.ledger
        if check not in ledger.finished:
            state = "cut off" if check in ledger.started else "not run"
            self.finish(check, replace(ledger.planned[check], outcome="errored", message=f"{state}: {why}"))

    def say(self, text: str, style: str = "") -> None:
        self.terminal.say(text, style)


class ResultsPlugin:
    def __init__(self, gates: GatePlugin, scribe: ResultSink, repeat: Callable[[Case], str], waiving: Waivers) -> None:
        self._gates, self._repeat, self._waiving = gates, repeat, waiving
        self._own_scribe, self._journal, self._terminal = scribe, scribe.journal, scribe.terminal
        self.scribe: Listener = scribe
        """A lane puts its own here."""
        self._result = problem("enginegate", "(run)", "no check has started")
        self._started, self._bad_input = 0.0, False

    def is_waived_away(self, item: pytest.Item) -> bool:
        return bool(self._waiving.skip_reason(self._journal.ledger.planned[item.nodeid]))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.passed:
            return
        suite = next((name for name in self._gates.plan.suites if name in Path(report.fspath).parts), "collection")
        result = problem(suite, report.nodeid, report.longreprtext)
        if report.skipped:
            # A job that declares what it needs must not lose a whole file to a missing package.
            outcome: Outcome = "errored" if self._gates.session.require_gpu else "skipped"
            result = replace(result, outcome=outcome, message=f"the whole file was skipped: {_skip_reason(report)}")
        self._journal.finish(report.nodeid, [result])
        self._own_scribe.bad_input |= report.failed

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._journal.plan({item.nodeid: self._blank(item) for item in session.items})
        left = [item for item in session.items if item.nodeid not in self._journal.ledger.finished]
        if kept := len(session.items) - len(left):
            self._terminal.say(f"resuming: {kept} checks are kept, {len(left)} are left", "bold")
        session.items[:] = left
        self._terminal.begin(len(left))

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._started, self._bad_input = round(time.time(), 3), False
        self.scribe.start(nodeid, self._started)
        self._gates.session.pool.used.clear()
        self._gates.session.stopwatch.lap()
        self._gates.session.pool.incidents.retried[:] = self._journal.setbacks.get(nodeid, ())
        self._result = self._journal.ledger.planned[nodeid]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        self._gates.session.timeout = self._waiving.timeout(self._result)
        if reason := self._waiving.skip_reason(self._result):
            pytest.skip(reason)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        result = replace(self._result, seconds=self._result.seconds + report.duration)
        if hasattr(report, "wasxfail") or item.get_closest_marker("xfail"):
            result = replace(
                result, outcome="errored", message="xfail would hide errors too. Use a line of waives.txt."
            )
        elif (result.outcome == "passed" and not report.passed) or (result.outcome == "skipped" and report.failed):
            outcome, message = self._explain(report, call)
            result = replace(result, outcome=outcome, message=message)
            if call.excinfo and isinstance(call.excinfo.value, NotRun):
                result = replace(result, facts=result.facts | {"after_failure": True})
        self._result = result
        if call.when == "teardown":
            result = self._with_facts(self._with_leaks(result), item, report.capstdout)
            self.scribe.finish(item.nodeid, self._waiving.apply(result), self._bad_input)
        return report

    def _with_leaks(self, result: Result) -> Result:
        """Otherwise the next case would run out of memory, and get the blame."""
        leaked = self._gates.session.pool.incidents.leaked
        if not leaked:
            return result
        message = f"the driver still holds GPU memory for ended processes {', '.join(map(str, sorted(leaked)))}."
        leaked.clear()
        outcome: Outcome = "failed" if result.outcome == "failed" else "errored"
        return replace(result, outcome=outcome, message=f"{result.message}\n{message}".strip())

    def _explain(self, report: pytest.TestReport, call: pytest.CallInfo[None]) -> tuple[Outcome, str]:
        error = call.excinfo.value if call.excinfo else None
        if report.skipped:
            return "skipped", _skip_reason(report)
        if isinstance(error, Unsupported):
            return "skipped", str(error)
        self._bad_input |= isinstance(error, InputError)
        if isinstance(error, GateError):
            return ("failed" if isinstance(error, CheckFailed) else "errored"), str(error)
        # Any other exception is a mistake in a test or in enginegate, and says nothing about the engine.
        wrong = call.when == "call" and (error is None or isinstance(error, AssertionError | pytest.fail.Exception))
        return ("failed" if wrong else "errored"), report.longreprtext

    def _blank(self, item: pytest.Item) -> Result:
        suite, facts = self._gates.suite_of(item.path), {}
        if case := case_of(item):
            facts = {
                "case": case.id,
                "model": case.model_name,
                "configuration": case.settings.label(),
                "backend": self._gates.session.backend.name,
                "repeat": self._repeat(case),
            }
        return Result(suite=suite, classname=f"{suite}.{item.path.stem}", name=item.name, outcome="passed", facts=facts)

    def _with_facts(self, result: Result, item: pytest.Item, printed: str) -> Result:
        session, context, case = self._gates.session, self._gates.context, case_of(item)
        logs = [f"{log.parent.name}/{log.name}" for worker in session.pool.used for log in worker.logs]
        facts = result.facts | {"started": self._started}
        facts |= {
            name: list(value) for name, value in (("logs", logs), ("retries", session.pool.incidents.retried)) if value
        }
        facts |= {name: value for name, value in item.user_properties if name == "speed"}
        lines = [printed]
        if context and context.case is case:
            if item.nodeid == self._gates.last_checks[case.id] and (idle := context.unexercised()):
                facts["unexercised"] = idle
            if result.outcome != "skipped":
                findings = [finding for verdict in context.verdicts for finding in verdict.findings]
                facts["device"] = context.ranks[0].device if context.ranks else None
                facts["emulated"] = sorted({what for rank in context.ranks for what in rank.emulated})
                facts["reference_dtype"] = (case.reference or case.model).reference_dtype
                facts["seed"], facts["revision"] = case.seed, context.artifacts.revision
                facts["engine_seconds"] = round(context.engine_seconds, 4)
                facts["stages"] = session.stopwatch.lap()
                facts["generated_tokens"] = context.generated_tokens
                if gpus := dict.fromkeys(context.placement.gpus):
                    facts["gpu_used_gb"] = [round(used_memory_gb(gpu.uuid), 1) for gpu in gpus]
                facts["longest_prompt"] = context.longest_prompt
                facts["findings"] = [asdict(finding) for finding in findings]
                facts |= {"divergence": context.divergence} if context.divergence else {}
                if context.in_flight and result.outcome == "failed":
                    facts["in_flight"] = context.in_flight.saved()
                lines += map(str, findings)
        return replace(result, output="\n".join(filter(None, lines)), facts=facts)


def _skip_reason(report: pytest.TestReport | pytest.CollectReport) -> str:
    return report.longrepr[2].removeprefix("Skipped: ") if isinstance(report.longrepr, tuple) else report.longreprtext
