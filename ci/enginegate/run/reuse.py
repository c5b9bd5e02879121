"""The pytest plugin that replays stored passes, and stores the passes of this run."""

import contextlib
import time
from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import pytest

from enginegate.artifacts import fingerprint
from enginegate.artifacts.digests import key_of
from enginegate.artifacts.fingerprint import CaseFiles
from enginegate.artifacts.passes import PassedCase
from enginegate.errors import GateError
from enginegate.plan.case import Case
from enginegate.report.redact import redact
from enginegate.report.results import Result
from enginegate.run.plugin import GatePlugin, case_of, is_timed
from enginegate.run.recording import ResultSink
from enginegate.run.waivers.applying import Waivers

_OF_ONE_RUN = ("started", "lane", "logs", "retries", "stages", "engine_seconds", "generated_tokens", "gpu_used_gb")
"""Facts that say when and how fast, which a replay must not repeat."""


@dataclass(frozen=True)
class _Running:
    """A case that this run judges itself."""

    key: str
    case: Case
    checks: list[str]
    stamps: object


class Reuse:
    def __init__(self, gates: GatePlugin, scribe: ResultSink, waiving: Waivers, replay: bool) -> None:
        """Every run stores its passes. Only with `replay` are any used."""
        self._gates, self._scribe, self._waiving, self._replay = gates, scribe, waiving, replay
        self._store, self._began = gates.session.store, time.time()
        self._running: list[_Running] = []
        self._suites = ""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, Any]:
        cases: dict[str, tuple[Case, list[pytest.Item]]] = {}
        for item in session.items:
            if case := case_of(item):
                cases.setdefault(case.id, (case, []))[1].append(item)
        try:
            self._sort_out(list(cases.values()))
        except (fingerprint.CannotFingerprint, OSError) as reason:
            if self._replay:
                self._scribe.say(f"--reuse replays nothing, because {reason}", "yellow")
        session.items[:] = [item for item in session.items if item.nodeid not in self._scribe.journal.ledger.finished]
        return (yield)

    def keep_passes(self) -> None:
        """Call once nothing more can be held against a check."""
        ledger, files = self._scribe.journal.ledger, CaseFiles(self._store)
        planned = Counter(blank.facts.get("case") for blank in ledger.planned.values())
        with contextlib.suppress(OSError):
            if self._running and self._suites == fingerprint.of_suites(self._root, self._store):
                # A resumed run has left out the checks that failed before it.
                for whole in (run for run in self._running if planned[run.case.id] == len(run.checks)):
                    with contextlib.suppress(OSError, GateError):
                        self._keep(whole, files)

    def _keep(self, run: _Running, files: CaseFiles) -> None:
        ledger = self._scribe.journal.ledger
        results = {check: ledger.finished.get(check, []) for check in run.checks}
        if not all(len(own) == 1 and _clean(own[0]) for own in results.values()):
            return
        passes = {check: own[0] for check, own in results.items() if own[0].outcome == "passed"}
        if not passes:
            return
        revision = next(filter(None, (result.facts.get("revision") for result in passes.values())), None)
        digest = files.digest(run.case, revision)  # first, so that the stamps show an edit made while it reads
        if files.stamps(run.case) == run.stamps and not files.changed_since(run.case, self._began):
            stored = redact({check: asdict(_timeless(result)) for check, result in passes.items()})
            passed = PassedCase(files=digest, run=ledger.runs[0].id, checks=run.checks, results=stored)
            self._store.verdicts.put(run.key, passed)

    @property
    def _root(self) -> Path:
        return next(iter(self._gates.plan.suites.values())).parent.resolve()

    def _sort_out(self, cases: Sequence[tuple[Case, list[pytest.Item]]]) -> None:
        session, files = self._gates.session, CaseFiles(self._store)
        if not cases:
            return
        if session.backend.name == "openai":
            raise fingerprint.CannotFingerprint("a server's code is out of sight")
        record, self._suites = self._scribe.journal.ledger.runs[0], fingerprint.of_suites(self._root, self._store)
        common = [
            fingerprint.installed(session.backend.name, self._store),
            [self._suites, fingerprint.imported(self._root, self._store), repr(session.backend)],
            [record.cpu, record.driver, record.cuda, sorted(gpu.name for gpu in record.gpus), record.image, record.ngc],
            [session.require_gpu, session.share_gpu, session.reference_memory_gb],
        ]
        for case, items in cases:
            key, checks = key_of([common, repr(case)]), [item.nodeid for item in items]
            timed = any(map(is_timed, items))
            if self._replay and not timed and self._replayed(key, case, checks, files):
                continue
            # Whatever comes of this run, the earlier pass is no longer the last word.
            with self._store.explaining():
                self._store.verdicts.forget(key)
            if not timed:
                with contextlib.suppress(OSError, GateError):  # the case will say what is wrong with its files
                    self._running.append(_Running(key, case, checks, files.stamps(case)))

    def _replayed(self, key: str, case: Case, checks: Sequence[str], files: CaseFiles) -> bool:
        passed, planned = self._store.verdicts.get(key), self._scribe.journal.ledger.planned
        if passed is None or not set(checks) <= set(passed.checks):
            return False
        try:
            if files.digest(case) != passed.files:
                return False
        except (OSError, GateError):  # the case will say what is wrong with them
            return False
        for check in checks:
            if check in passed.results and not self._waiving.skip_reason(planned[check]):
                result = Result(**passed.results[check])
                facts = result.facts | planned[check].facts | {"reused": passed.run}
                self._scribe.finish(check, self._waiving.apply(replace(result, facts=facts)))
        # Its skipped checks run again, and alone they do not put all of the case to a gate.
        self._gates.last_checks[case.id] = ""
        return True


def _clean(result: Result) -> bool:
    return result.outcome in ("passed", "skipped") and not {"waiver", "unexercised"} & result.facts.keys()


def _timeless(result: Result) -> Result:
    return replace(result, seconds=0, facts={k: v for k, v in result.facts.items() if k not in _OF_ONE_RUN})
