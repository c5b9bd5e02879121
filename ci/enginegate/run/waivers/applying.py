"""Applies waives.txt to a run's checks, and says which of its lines should go."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

from enginegate.artifacts.sources import shape_of
from enginegate.errors import GateError
from enginegate.plan.machine import Machine
from enginegate.report.results import Result, by_suite, of_cases, problem, verdict
from enginegate.run.waivers.file import FILE_NAME, Waiver, WaiverIndex, names_of, read_waivers
from enginegate.run.waivers.unmatched import unmatched


class Waivers:
    """The waivers that hold for one run, with its backend and machine, on this day."""

    def __init__(self, folder: Path | None, backend: str, machine: Machine) -> None:
        """With no suites folder, or no waives.txt in it, nothing is waived."""
        self._folder = folder
        self._today = datetime.now(timezone.utc).date()
        self._all: Sequence[Waiver] = ()
        if folder and (folder / FILE_NAME).exists():
            self._all = read_waivers(folder / FILE_NAME)
        self._index = WaiverIndex(waiver for waiver in self._all if waiver.holds_on(backend, machine))

    def skip_reason(self, check: Result) -> str | None:
        """Why the check is not to run, if a SKIP line matches it."""
        waiver = self._waiver(check)
        if waiver and waiver.marker == "SKIP":
            return f"waived by {waiver}"
        return None

    def timeout(self, check: Result) -> float | None:
        """The seconds that a TIMEOUT line gives the check, if one does."""
        for waiver in self._matching(check):
            if waiver.seconds and not waiver.expired(self._today):
                return waiver.seconds
        return None

    def apply(self, result: Result) -> Result:
        """A waived failure becomes a skip, and so does a waived check that an engine's death kept from running.

        Any other error says nothing about the engine, so no waiver touches it.
        """
        facts = result.facts.copy()
        outcome = result.outcome
        message = result.message
        waiver = self._waiver(result)
        engines_fault = outcome == "failed" or (outcome == "errored" and "after_failure" in facts)
        if waiver and engines_fault:
            state = "failed" if outcome == "failed" else "not run"
            outcome = "skipped"
            message = f"{state}, but waived by {waiver}\n{message}"
        elif outcome == "failed":
            # No waiver holds, so any that matches has expired.
            expired = self._waiving(result)
            if expired:
                message += f"\nIts waiver has expired: {expired[0]}"
        if waiver and outcome == "passed":
            facts["waiver"] = f"passed despite {waiver}"
        elif waiver and (engines_fault or waiver.marker == "SKIP"):
            facts["waiver"] = str(waiver)
        return replace(result, outcome=outcome, message=message, facts=facts)

    def notes(self, results: Sequence[Result] = ()) -> list[str]:
        """The waivers that have expired, match nothing, or covered only checks that passed."""
        covered: dict[Waiver, list[Result]] = {}
        for result in results:
            for waiver in self._matching(result):
                covered.setdefault(waiver, []).append(result)
        notes = [f"expired: {_described(waiver)}" for waiver in self._all if waiver.expired(self._today)]
        for waiver, own in covered.items():
            ran = [result for result in own if _ran_or_was_waived(result)]
            if waiver.marker == "XFAIL" and {result.outcome for result in ran} == {"passed"}:
                notes.append(f"now passing ({len(ran)} of its checks ran): {_described(waiver)}")
        unseen = [waiver for waiver in self._all if waiver not in covered]
        if self._folder and unseen:
            try:
                notes += [f"unmatched: {_described(waiver)}" for waiver in unmatched(unseen, self._folder, shape_of)]
            except GateError as error:
                notes.append(f"not compared with the nightly plan, which cannot be made: {error}")
        return notes

    def _matching(self, check: Result) -> list[Waiver]:
        """Every line that matches the check, expired or not."""
        # The steps of a native suite, and problems that are no check, have no test file.
        file = check.classname.removeprefix(f"{check.suite}.")
        if not self._all or file == check.classname or check.facts.get("backend") == "native":
            return []
        return self._index.matching(names_of(check.suite, f"{file}.py", check.name, check.facts.get("case")))

    def _waiving(self, check: Result) -> list[Waiver]:
        """The matching lines other than TIMEOUT, which waives nothing."""
        return [waiver for waiver in self._matching(check) if waiver.marker != "TIMEOUT"]

    def _waiver(self, check: Result) -> Waiver | None:
        """The waiver that holds for the check: the first SKIP that has not expired, or else the first of any kind."""
        live = [waiver for waiver in self._waiving(check) if not waiver.expired(self._today)]
        for waiver in live:
            if waiver.marker == "SKIP":
                return waiver
        return live[0] if live else None


def wholly_waived(results: Sequence[Result]) -> Iterator[Result]:
    """An error for each suite that passed with every check waived. No check could have failed, so it was not tested."""
    for suite, own in by_suite(results).items():
        ran = [result for result in of_cases(own) if _ran_or_was_waived(result)]
        if verdict(own) == "passed" and ran and all("waiver" in result.facts for result in ran):
            yield problem(suite, "(suite)", f"every check that ran is waived. Remove or narrow a line of {FILE_NAME}.")


def _ran_or_was_waived(result: Result) -> bool:
    return result.outcome != "skipped" or "waiver" in result.facts


def _described(waiver: Waiver) -> str:
    return f"{waiver} for {waiver.pattern}"
