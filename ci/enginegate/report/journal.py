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
"""How long a run waits for its folder, since a killed run's report may still be being written."""
_LOCK_POLL_SECONDS = 0.1
_CHANGES_NAMED = 8


@dataclass
class JournalState:
    """What a journal says, so far."""

    runs: list[RunRecord] = field(default_factory=list)
    """One, once the run has begun. A resumed run is still the same run."""
    inputs: dict[str, Any] = field(default_factory=dict)
    """What the results depend on. The run can be resumed only while these stay the same."""
    planned: dict[str, Result] = field(default_factory=dict)
    """Under each check's key, a result that holds what the plan knows of it."""
    started: dict[str, float] = field(default_factory=dict)
    """When each check began, in seconds since the epoch."""
    finished: dict[str, list[Result]] = field(default_factory=dict)
    ended: bool = False

    def apply(self, event: Mapping[str, Any]) -> None:
        """Take in one line of the journal."""
        match event["event"]:
            case "run":
                self.runs = [RunRecord.model_validate(event["record"])]
                self.inputs = dict(event["inputs"])
                self.started = {}
                self.ended = False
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
        """The results so far, with an error for each check that has none.

        `stopped` says why the run ended early. That is an error even if every check had finished.
        """
        results = []
        for key in self.planned | self.finished:
            if key in self.finished:
                results += self.finished[key]
            else:
                results.append(self._cut_off(key, stopped or "the run ended"))
        if stopped and self.planned.keys() <= self.finished.keys():
            results.append(problem("enginegate", "(run)", stopped))
        if self.runs:
            return self.runs[0].claim(results)
        return results

    def settled(self) -> list[str]:
        """What a resumed run keeps: every wrong answer, and each case whose checks all reached a verdict."""
        unsettled = {self._case(key) for key in self.planned if "errored" in self._outcomes(key)}
        return [key for key in self.planned if "failed" in self._outcomes(key) or self._case(key) not in unsettled]

    def setbacks(self) -> dict[str, list[str]]:
        """For each check that was tried and got no verdict, why, with the reasons of the tries before."""
        reasons = {}
        for key in self.started:
            results = self.finished.get(key) or [self._cut_off(key, "the run was stopped")]
            for result in results:
                if result.outcome == "errored":
                    reasons[key] = [*result.facts.get("retries", ()), result.message]
        return reasons

    def _outcomes(self, key: str) -> set[str]:
        if key not in self.finished:
            return {"errored"}
        return {result.outcome for result in self.finished[key]}

    def _case(self, key: str) -> str:
        """A check that takes no case stands for itself."""
        return str(self.planned[key].facts.get("case", key))

    def _cut_off(self, key: str, why: str) -> Result:
        blank = replace(self.planned[key], outcome="errored")
        if key not in self.started:
            return replace(blank, message=f"not run: {why}")
        return replace(blank, message=f"cut off: {why}", facts=blank.facts | {"started": self.started[key]})


def read_journal(path: Path) -> JournalState:
    state = JournalState()
    # What follows the last line break is a line that a kill cut short.
    whole_lines = path.read_bytes().split(b"\n")[:-1]
    for number, line in enumerate(whole_lines, 1):
        try:
            event = json.loads(line)
            if number == 1 and event["version"] != JOURNAL_VERSION:
                raise InputError(f"{path} is of version {event['version']}, not {JOURNAL_VERSION}. Upgrade enginegate.")
            state.apply(event)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise InputError(f"{path}:{number}: the journal is damaged. Run again without --resume.") from None
    return state


class Journal:
    """Writes one run's journal. Its lock on that file keeps other runs out of the report folder."""

    def __init__(self, out: Path) -> None:
        self.path = out / JOURNAL
        self.state = JournalState()
        self.setbacks: dict[str, list[str]] = {}
        """In a resumed run, why each check's earlier tries got no verdict."""
        try:
            out.mkdir(parents=True, exist_ok=True)
            self.lock = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            raise InputError(
                f"cannot write the report to {out} ({error.strerror}). Give --out a writable folder."
            ) from None
        deadline = time.monotonic() + _LOCK_SECONDS
        while not self._try_lock():
            if time.monotonic() > deadline:
                self.close()
                raise InputError(f"another run is writing to {out}. Give this one its own --out.")
            time.sleep(_LOCK_POLL_SECONDS)

    def begin(self, run: RunRecord, inputs: Mapping[str, Any], resume: bool) -> None:
        """Start the journal anew or, with `resume`, go on with its run if that got as far as a plan."""
        earlier = read_journal(self.path) if resume else JournalState()
        if earlier.planned:
            self._require_same_inputs(earlier.inputs, inputs)
            end_of_whole_lines = self.path.read_bytes().rfind(b"\n") + 1
            os.ftruncate(self.lock, end_of_whole_lines)
            self.state = earlier
            self.setbacks = earlier.setbacks()
            run = earlier.runs[0]
        else:
            os.ftruncate(self.lock, 0)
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

    def _require_same_inputs(self, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        changed = [name for name in {**before, **now} if before.get(name) != now.get(name)]
        if changed:
            names = ", ".join(changed[:_CHANGES_NAMED])
            raise InputError(f"cannot resume {self.path}: these have changed: {names}. Run without --resume.")

    def _try_lock(self) -> bool:
        """False if another run holds the lock."""
        with contextlib.suppress(OSError):  # some cluster filesystems have no locks
            try:
                fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
        return True

    def _write(self, name: str, **fields: Any) -> None:
        self.state.apply({"event": name} | fields)
        line = json.dumps({"event": name} | redact(fields)).encode() + b"\n"
        try:
            while line:
                written = os.write(self.lock, line)
                line = line[written:]
        except OSError as error:
            raise SetupError(f"cannot write {self.path} ({error.strerror}).") from None


def _resumed(result: Result) -> Result:
    return replace(result, facts=result.facts | {"resumed": True})
