"""Finds the waivers that no check of the whole nightly plan answers to.

Test files are parsed and not imported, since each suite may need its own environment.
"""

import ast
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from enginegate.plan.machine import Machine
from enginegate.plan.planner import Planner
from enginegate.plan.schema import Model, backend_names
from enginegate.plan.shape import Shape
from enginegate.plan.suite import suite_names
from enginegate.plan.waivers import Index, Waiver, names_of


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
                unsupported=lambda *_: None,
            ).plan([suite])
            # Whether `tp: auto` is possible depends on the machine.
            cases = [case.id for case in plan.cases] + [c.id for c in plan.left_out if c.id.endswith("-tp_auto")]
            exact, loose = Index(open_here), Index(cut for waiver in open_here for cut in _without_parameters(waiver))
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
