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


def unmatched(waivers: Sequence[Waiver], folder: Path, shape_of: Callable[[Model], Shape]) -> list[Waiver]:
    """Plans no more than it must, because a model with no `shape` costs a request to the hub."""
    left, suites = {waiver.line: waiver for waiver in waivers}, suite_names(folder)

    def concerns(waiver: Waiver, suite: str) -> bool:
        named = [name for name in suites if waiver.pattern.lower().startswith((f"{name.lower()}/", f"{name.lower()}-"))]
        return suite in (named or suites)

    for suite in suites:
        for backend in backend_names():
            if not (open_here := [waiver for waiver in left.values() if concerns(waiver, suite)]):
                break
            plan = Planner(
                folder,
                tier="nightly",
                backend=backend,
                machine=Machine(),
                shape_of=shape_of,
                refusal=lambda _: None,
            ).plan([suite])
            # Whether `tp: auto` is possible depends on the machine.
            cases = [case.id for case in plan.cases] + [c.id for c in plan.left_out if c.id.endswith("-tp_auto")]
            exact, loose = (
                WaiverIndex(open_here),
                WaiverIndex(cut for waiver in open_here for cut in _without_parameters(waiver)),
            )
            for file, test, parametrized in _tests(folder / suite):
                names = {name for case in (None, *cases) for name in names_of(suite, file, test, case)}
                for waiver in (loose if parametrized else exact).matching(names):
                    left.pop(waiver.line, None)
    return list(left.values())


def _without_parameters(waiver: Waiver) -> Iterator[Waiver]:
    """`test[case-a]` as itself, as `test[case]` and so on, since a test's own parameters are unknown until it runs."""
    yield waiver
    test, _, inside = waiver.pattern.partition("[")
    yield from (replace(waiver, pattern=f"{test}[{inside[:at]}]") for at, mark in enumerate(inside) if mark == "-")


def _tests(suite: Path) -> Iterator[tuple[str, str, bool]]:
    """The file and name of each test, and whether it has parameters of its own."""
    for file in sorted(suite.rglob("test_*.py")):
        try:
            tree = ast.parse(file.read_bytes())
        except (OSError, SyntaxError, ValueError):  # running that suite reports it
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef) and node.name.startswith("test"):
                yield file.name, node.name, any("parametrize" in ast.dump(mark) for mark in node.decorator_list)
            elif isinstance(node, ast.alias) and (name := node.asname or node.name).startswith("test"):
                yield file.name, name, True


class Waivers:
    def __init__(self, folder: Path | None, backend: str, machine: Machine) -> None:
        """With no suites folder, or no waives.txt in it, nothing is waived."""
        self._folder, self._today = folder, datetime.now(timezone.utc).date()
        self._all = read_waivers(folder / FILE_NAME) if folder and (folder / FILE_NAME).exists() else ()
        self._index = WaiverIndex(waiver for waiver in self._all if waiver.holds_on(backend, machine))
        self._cut_short: set[str | None] = set()
        """Cases in which a waived check was skipped or failed, and so may not have reached its gates."""

    def skip_reason(self, check: Result) -> str | None:
        waiver = self._waiver(check)
        return f"waived by {waiver}" if waiver and waiver.marker == "SKIP" else None

    def timeout(self, check: Result) -> float | None:
        return next((w.seconds for w in self._matching(check) if w.seconds and not w.expired(self._today)), None)

    def apply(self, result: Result) -> Result:
        """A waived failure becomes a skip, and so does a waived check that an engine's death kept from running.

        Any other error says nothing about the engine, so no waiver touches it.
        """
        facts, waiver = dict(result.facts), self._waiver(result)
        outcome, message = result.outcome, result.message
        engines_fault = outcome == "failed" or (outcome == "errored" and "after_failure" in facts)
        if waiver and engines_fault:
            state = "failed" if outcome == "failed" else "not run"
            outcome, message = "skipped", f"{state}, but waived by {waiver}\n{message}"
        elif outcome == "failed" and (expired := [w for w in self._matching(result) if w.marker != "TIMEOUT"]):
            message += f"\nIts waiver has expired: {expired[0]}"
        if waiver and outcome == "passed":
            facts["waiver"] = f"passed despite {waiver}"
        elif waiver and (engines_fault or waiver.marker == "SKIP"):
            facts["waiver"] = str(waiver)
            self._cut_short.add(facts.get("case"))
        if facts.get("case") in self._cut_short:
            facts.pop("unexercised", None)
        return replace(result, outcome=outcome, message=message, facts=facts)

    def notes(self, results: Sequence[Result] = ()) -> list[str]:
        """The waivers that have expired, match nothing, or covered only checks that passed."""
        covered: dict[Waiver, list[Result]] = {}
        for result in results:
            for waiver in self._matching(result):
                covered.setdefault(waiver, []).append(result)
        notes = [f"expired: {_described(waiver)}" for waiver in self._all if waiver.expired(self._today)]
        for waiver, own in covered.items():
            ran = [result for result in own if result.outcome != "skipped" or "waiver" in result.facts]
            if waiver.marker == "XFAIL" and {result.outcome for result in ran} == {"passed"}:
                notes.append(f"now passing ({len(ran)} of its checks ran): {_described(waiver)}")
        if self._folder and (unseen := [waiver for waiver in self._all if waiver not in covered]):
            try:
                notes += [f"unmatched: {_described(waiver)}" for waiver in unmatched(unseen, self._folder, shape_of)]
            except GateError as error:
                notes.append(f"not compared with the nightly plan, which cannot be made: {error}")
        return notes

    def _matching(self, check: Result) -> list[Waiver]:
        # The steps of a native suite, and problems that are no check, have no test file.
        file = check.classname.removeprefix(f"{check.suite}.")
        if not self._all or file == check.classname or check.facts.get("backend") == "native":
            return []
        return self._index.matching(names_of(check.suite, f"{file}.py", check.name, check.facts.get("case")))

    def _waiver(self, check: Result) -> Waiver | None:
        live = [w for w in self._matching(check) if w.marker != "TIMEOUT" and not w.expired(self._today)]
        return min(live, key=lambda waiver: waiver.marker != "SKIP", default=None)


def wholly_waived(results: Sequence[Result]) -> Iterator[Result]:
    """A suite in which no check could have failed has not been tested."""
    for suite, own in by_suite(results).items():
        waived = [
            "waiver" in result.facts
            for result in of_cases(own)
            if result.outcome != "skipped" or "waiver" in result.facts
        ]
        if verdict(own) == "passed" and waived and all(waived):
            yield problem(suite, "(suite)", f"every check that ran is waived. Remove or narrow a line of {FILE_NAME}.")


def _described(waiver: Waiver) -> str:
    return f"{waiver} for {waiver.pattern}"
