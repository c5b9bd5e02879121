"""`--reuse`: the pytest plugin that replays stored passes, and stores the passes of this run."""

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Generator, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, cast

import pytest

from enginegate.artifacts import fingerprint
from enginegate.artifacts.digests import key_of
from enginegate.artifacts.fingerprint import CannotFingerprint, CaseFiles
from enginegate.artifacts.passes import PassedCase
from enginegate.errors import GateError
from enginegate.plan.case import Case
from enginegate.report.redact import redact
from enginegate.report.results import Facts, Result
from enginegate.run.plugin import FixturePlugin, case_of, is_timed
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
    """Every run stores its passes under the fingerprint of their inputs. Only with `replay` are any used."""

    def __init__(self, fixtures: FixturePlugin, sink: ResultSink, waivers: Waivers, replay: bool) -> None:
        self._fixtures = fixtures
        self._sink = sink
        self._waivers = waivers
        self._replay = replay
        self._store = fixtures.session.store
        self._began = time.time()
        self._running: list[_Running] = []
        self._suites_at_start = ""
        self._search_path: list[str] = []
        """What decides which file a test's import finds."""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, Any]:
        """Take the checks that can be replayed out of pytest's list."""
        try:
            self._sort_out(session.items)
        except (CannotFingerprint, OSError) as reason:
            if self._replay:
                self._sink.say(f"--reuse replays nothing, because {reason}", "yellow")
        session.items[:] = [item for item in session.items if item.nodeid not in self._sink.journal.state.finished]
        return (yield)

    def keep_passes(self) -> None:
        """Store the cases that passed. Call this once nothing more can be held against a check."""
        planned = Counter(blank.facts.get("case") for blank in self._sink.journal.state.planned.values())
        files = CaseFiles(self._store)
        with contextlib.suppress(OSError):
            if not self._running or self._suites_at_start != self._suites():
                return
            for running in self._running:
                # A resumed run has left out the checks that failed before it.
                if planned[running.case.id] == len(running.checks):
                    with contextlib.suppress(OSError, GateError):
                        self._keep(running, files)

    def _keep(self, running: _Running, files: CaseFiles) -> None:
        state = self._sink.journal.state
        results = {check: state.finished.get(check, []) for check in running.checks}
        if not all(len(own) == 1 and _is_clean(own[0]) for own in results.values()):
            return
        passes = {check: own[0] for check, own in results.items() if own[0].outcome == "passed"}
        if not passes:
            return
        revision = next(filter(None, (result.facts.get("revision") for result in passes.values())), None)
        # First, so that the stamps show an edit made while it reads.
        digest = self._with_search_path(files.digest(running.case, revision), passes.values())
        if files.stamps(running.case) == running.stamps and not files.changed_since(running.case, self._began):
            stored = redact({check: asdict(_timeless(result)) for check, result in passes.items()})
            passed = PassedCase(files=digest, run=state.runs[0].id, checks=running.checks, results=stored)
            self._store.verdicts.put(running.key, passed)

    def _with_search_path(self, digest: str, results: Iterable[Result]) -> str:
        """A pass that imported loose modules holds only where the same imports would find the same files."""
        if any("imported" in result.facts for result in results):
            return key_of([digest, self._search_path])
        return digest

    def _suites(self) -> str:
        return fingerprint.suites(self._fixtures.suites_root, self._store, with_planning_files=False)

    def _common_inputs(self) -> list[object]:
        """What every case's verdict depends on."""
        session = self._fixtures.session
        if session.backend.uses_server:
            raise CannotFingerprint("a server's code is out of sight")
        record = self._sink.journal.state.runs[0]
        self._suites_at_start = self._suites()
        self._search_path = [str(Path.cwd()), str(self._fixtures.suites_root), *dict.fromkeys(sys.path)]
        imported_so_far = self._fixtures.imported_modules()
        return [
            fingerprint.installed(session.backend.name, self._store),
            [self._suites_at_start, imported_so_far, repr(session.backend)],
            [record.cpu, record.driver, record.cuda, sorted(gpu.name for gpu in record.gpus), record.image, record.ngc],
            [session.require_gpu, session.share_gpu, session.reference_memory_gb],
        ]

    def _sort_out(self, items: Sequence[pytest.Item]) -> None:
        """Replay each case that can be, and note the inputs of the others."""
        by_case: dict[str, tuple[Case, list[pytest.Item]]] = {}
        for item in items:
            if case := case_of(item):
                by_case.setdefault(case.id, (case, []))[1].append(item)
        if not by_case:
            return
        common = self._common_inputs()
        files = CaseFiles(self._store)
        for case, own in by_case.values():
            key = key_of([common, repr(case)])
            checks = [item.nodeid for item in own]
            timed = any(map(is_timed, own))
            if self._replay and not timed and self._replayed(key, case, checks, files):
                continue
            # Whatever comes of this run, the earlier pass is no longer the last word.
            with self._store.explaining():
                self._store.verdicts.forget(key)
            if not timed:
                with contextlib.suppress(OSError, GateError):  # the case will say what is wrong with its files
                    self._running.append(_Running(key, case, checks, files.stamps(case)))

    def _replayed(self, key: str, case: Case, checks: Sequence[str], files: CaseFiles) -> bool:
        """Send the case's stored passes to the sink, if it has some that still hold."""
        passed = self._store.verdicts.get(key)
        if passed is None or not set(checks) <= set(passed.checks):
            return False
        results = {check: Result(**stored) for check, stored in passed.results.items()}
        if any(fingerprint.changed_imports(one.facts.get("imported", {}), self._store) for one in results.values()):
            return False
        try:
            if self._with_search_path(files.digest(case), results.values()) != passed.files:
                return False
        except (OSError, GateError):  # the case will say what is wrong with them
            return False
        planned = self._sink.journal.state.planned
        for check in checks:
            if check in results and not self._waivers.skip_reason(planned[check]):
                facts = results[check].facts | planned[check].facts | {"reused": passed.run}
                self._sink.finish(check, self._waivers.apply(replace(results[check], facts=facts)))
        return True


def _is_clean(result: Result) -> bool:
    return result.outcome in ("passed", "skipped") and "waiver" not in result.facts


def _timeless(result: Result) -> Result:
    facts = {name: value for name, value in result.facts.items() if name not in _OF_ONE_RUN}
    return replace(result, seconds=0, facts=cast(Facts, facts))
