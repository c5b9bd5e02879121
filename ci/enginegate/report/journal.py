"""The journal: one line of JSON for each start and each result, as it happens. A report can be made from any part."""

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from enginegate.errors import InputError, SetupError
from enginegate.report.redact import redact
from enginegate.report.results import Result, problem
from enginegate.report.runs import RunRecord
from enginegate.report.stale import JOURNAL

JOURNAL_VERSION = 1
KILLED = "the run was killed"
_LOCK_SECONDS = 10.0


@dataclass
class JournalState:
    """What a journal says, so far."""

    runs: list[RunRecord] = field(default_factory=list)
    """One, once the run has begun. A resumed run is still the same run."""
    inputs: dict[str, Any] = field(default_factory=dict)
    planned: dict[str, Result] = field(default_factory=dict)
    started: dict[str, float] = field(default_factory=dict)
    finished: dict[str, list[Result]] = field(default_factory=dict)
    ended: bool = False

    def apply(self, event: Mapping[str, Any]) -> None:
        match event["event"]:
            case "run":
                self.runs = [RunRecord.model_validate(event["record"])]
                self.inputs, self.started, self.ended = dict(event["inputs"]), {}, False
                self.finished = {key: [_resumed(result) for result in self.finished[key]] for key in event["kept"]}
            case "planned":
                self.planned |= {key: Result(**blank) for key, blank in event["checks"].items()}
            case "start":
                self.started[event["check"]] = event["at"]
            case "result":
                self.finished[event["check"]] = [Result(**result) for result in event["results"]]
            case "end":
                self.ended = True

    def results(self, stopped: str | None) -> list[Result]:
        """`stopped` says why the run ended early. That is an error even if every check had finished."""
        results = []
        for key in self.planned | self.finished:
            results += self.finished[key] if key in self.finished else [self._cut_off(key, stopped or "the run ended")]
        if stopped and self.planned.keys() <= self.finished.keys():
            results.append(problem("enginegate", "(run)", stopped))
        return self.runs[0].claim(results) if self.runs else results

    def settled(self) -> list[str]:
        """What a resumed run keeps: every wrong answer, and each case whose checks all reached a verdict."""

        def outcomes(key: str) -> set[str]:
            return {result.outcome for result in self.finished[key]} if key in self.finished else {"errored"}

        def case(key: str) -> str:
            return str(self.planned[key].facts.get("case", key))

        unsettled = {case(key) for key in self.planned if "errored" in outcomes(key)}
        return [key for key in self.planned if "failed" in outcomes(key) or case(key) not in unsettled]

    def setbacks(self) -> dict[str, list[str]]:
        """For each check that was tried and got no verdict, why, with the reasons of the tries before."""
        tried = {key: self.finished.get(key) or [self._cut_off(key, "the run was stopped")] for key in self.started}
        return {
            key: [*result.facts.get("retries", ()), result.message]
            for key, results in tried.items()
            for result in results
            if result.outcome == "errored"
        }

    def _cut_off(self, key: str, why: str) -> Result:
        blank = replace(self.planned[key], outcome="errored")
        if key not in self.started:
            return replace(blank, message=f"not run: {why}")
        return replace(blank, message=f"cut off: {why}", facts=blank.facts | {"started": self.started[key]})


def read_journal(path: Path) -> JournalState:
    ledger = JournalState()
    # What follows the last line break is a line that a kill cut short.
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1], 1):
        try:
            event = json.loads(line)
            if number == 1 and event["version"] != JOURNAL_VERSION:
                raise InputError(f"{path} is of version {event['version']}, not {JOURNAL_VERSION}. Upgrade enginegate.")
            ledger.apply(event)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise InputError(f"{path}:{number}: the journal is damaged. Run again without --resume.") from None
    return ledger


class Journal:
    """Holds the report folder for one run."""

    def __init__(self, out: Path) -> None:
        self.path, self.ledger = out / JOURNAL, JournalState()
        self.setbacks: dict[str, list[str]] = {}
        try:
            out.mkdir(parents=True, exist_ok=True)
            self.lock = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            raise InputError(
                f"cannot write the report to {out} ({error.strerror}). Give --out a writable folder."
            ) from None
        deadline = time.monotonic() + _LOCK_SECONDS  # a killed run's report may still be being written
        while not self._locked():
            if time.monotonic() > deadline:
                self.close()
                raise InputError(f"another run is writing to {out}. Give this one its own --out.")
            time.sleep(0.1)

    def begin(self, run: RunRecord, inputs: Mapping[str, Any], resume: bool) -> None:
        earlier = read_journal(self.path) if resume else JournalState()
        changed = [name for name in {**earlier.inputs, **inputs} if earlier.inputs.get(name) != inputs.get(name)]
        if earlier.planned and changed:
            raise InputError(
                f"cannot resume {self.path}: these have changed: {', '.join(changed[:8])}. Run without --resume."
            )
        os.ftruncate(self.lock, self.path.read_bytes().rfind(b"\n") + 1 if earlier.planned else 0)
        if earlier.planned:
            self.ledger, self.setbacks, run = earlier, earlier.setbacks(), earlier.runs[0]
        self._write("run", version=JOURNAL_VERSION, record=run.model_dump(), inputs=inputs, kept=earlier.settled())

    def plan(self, checks: Mapping[str, Result]) -> None:
        self._write("planned", checks={key: asdict(blank) for key, blank in checks.items()})

    def start(self, key: str, at: float) -> None:
        self._write("start", check=key, at=at)

    def finish(self, key: str, results: Sequence[Result]) -> None:
        self._write("result", check=key, results=list(map(asdict, results)))

    def end(self) -> None:
        self._write("end", at=round(time.time(), 3))

    def close(self) -> None:
        os.close(self.lock)

    def _locked(self) -> bool:
        with contextlib.suppress(OSError):  # some cluster filesystems have no locks
            try:
                fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
        return True

    def _write(self, name: str, **fields: Any) -> None:
        self.ledger.apply({"event": name} | fields)
        line = json.dumps({"event": name} | redact(fields)).encode() + b"\n"
        try:
            while line:
                line = line[os.write(self.lock, line) :]
        except OSError as error:
            raise SetupError(f"cannot write {self.path} ({error.strerror}).") from None


def _resumed(result: Result) -> Result:
    return replace(result, facts=result.facts | {"resumed": True})
