"""Applies waives.txt to a run's checks, and says which of its lines should go."""

import ast
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

from enginegate.artifacts.sources import shape_of
from enginegate.errors import GateError
from enginegate.plan.machine import Machine
from enginegate.plan.planner import Planner
from enginegate.plan.schema import Model, backend_names
from enginegate.plan.shape import Shape
from enginegate.plan.suite import suite_names
from enginegate.report.results import Result, by_suite, of_cases, problem, verdict
from enginegate.run.waivers.file import FILE_NAME, Waiver, WaiverIndex, names_of, read_waivers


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


def unmatched(waivers: Sequence[Waiver], folder: Path, shape_of: Callable[[Model], Shape]) -> list[Waiver]:
    """The waivers that match no check in the nightly plan of any backend.

    This plans no more than it must, because a model with no `shape` costs a request to the hub.
    """
    remaining = {waiver.line: waiver for waiver in waivers}
    suites = suite_names(folder)
    for suite in suites:
        for backend in backend_names():
            candidates = [waiver for waiver in remaining.values() if _may_concern(waiver, suite, suites)]
            if not candidates:
                break
            cases = _nightly_case_ids(folder, suite, backend, shape_of)
            for waiver in _matching_a_test(candidates, folder, suite, cases):
                remaining.pop(waiver.line, None)
    return list(remaining.values())


def _may_concern(waiver: Waiver, suite: str, suites: Sequence[str]) -> bool:
    """A pattern that starts with a suite's name concerns that suite alone. Any other may concern them all."""
    pattern = waiver.pattern.lower()
    named = [name for name in suites if pattern.startswith((f"{name.lower()}/", f"{name.lower()}-"))]
    return not named or suite in named


def _nightly_case_ids(folder: Path, suite: str, backend: str, shape_of: Callable[[Model], Shape]) -> list[str]:
    planner = Planner(
        folder,
        tier="nightly",
        backend=backend,
        machine=Machine(),
        shape_of=shape_of,
        refusal=lambda _: None,
        uses_server=True,
    )
    plan = planner.plan([suite])
    # Whether `tp: auto` is possible depends on the machine.
    automatic = [case.id for case in plan.left_out if case.id.endswith("-tp_auto")]
    return [case.id for case in plan.cases] + automatic


def _matching_a_test(waivers: Sequence[Waiver], folder: Path, suite: str, cases: Sequence[str]) -> Iterator[Waiver]:
    """The waivers that match one of the suite's tests, alone or on one of these cases."""
    exact = WaiverIndex(waivers)
    loose = WaiverIndex(shortened for waiver in waivers for shortened in _without_parameters(waiver))
    for file, test, parametrized in _tests(folder / suite):
        names = {name for case in (None, *cases) for name in names_of(suite, file, test, case)}
        index = loose if parametrized else exact
        yield from index.matching(names)


def _without_parameters(waiver: Waiver) -> Iterator[Waiver]:
    """`test[case-a]` as itself, as `test[case]` and so on, since a test's own parameters are unknown until it runs."""
    yield waiver
    test, _, inside = waiver.pattern.partition("[")
    for position, character in enumerate(inside):
        if character == "-":
            yield replace(waiver, pattern=f"{test}[{inside[:position]}]")


def _tests(suite: Path) -> Iterator[tuple[str, str, bool]]:
    """The file and name of each test, and whether it has parameters of its own."""
    for file in sorted(suite.rglob("test_*.py")):
        try:
            tree = ast.parse(file.read_bytes())
        except (OSError, SyntaxError, ValueError):  # running that suite reports it
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef) and node.name.startswith("test"):
                parametrized = any("parametrize" in ast.dump(mark) for mark in node.decorator_list)
                yield file.name, node.name, parametrized
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id.startswith("test_"):
                yield file.name, node.id, True  # made by a call, such as `checks.standard`
            elif isinstance(node, ast.alias):
                name = node.asname or node.name
                if name.startswith("test"):
                    yield file.name, name, True  # an imported test, whose decorators are in another file
