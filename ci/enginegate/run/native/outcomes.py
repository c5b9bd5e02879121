"""Turns what a step left behind into results: XML, printed figures and files."""

import glob
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from enginegate.errors import CheckFailed, Inconclusive
from enginegate.report.junit import read_junit
from enginegate.report.results import RED, Result, counts
from enginegate.run.native.schema import NativeStep

_WORST_FIRST = ("failed", "errored", "passed", "skipped")
_OUTPUT_LINES = 40
"""How many of the last lines of a ctest test's output go into the message of its failure."""
_CTEST_ENDING = re.compile(
    r"(?m)^ *\d+/\d+ Test +#\d+: (.+?) \.*(?:\*\*\*)?((?:Exception|Timeout|Subprocess).*?) +[\d.]+ sec$"
)
"""A line of ctest's console for a test that crashed or timed out. Its groups are the test's name and how it ended."""


def read_tests(step: NativeStep, xml: Path, log: Path) -> list[Result]:
    """One result for each test. Under mpirun, it is the worst that any rank saw."""
    by_name: dict[str, list[tuple[str, Result]]] = {}
    for file in sorted(xml.glob("*.xml")):
        rank = file.stem
        for test in read_junit(file):
            name = test.name if step.ctest else f"{test.classname}.{test.name}"
            by_name.setdefault(name, []).append((rank, test))
    endings = {}
    if step.ctest:
        # ctest's XML has the test's output, but only its console tells a crash from a failure.
        endings = dict(_CTEST_ENDING.findall(log.read_text(errors="replace")))
    return [_worst_result(step, name, ranks, endings.get(name, "Failed")) for name, ranks in by_name.items()]


def _worst_result(step: NativeStep, name: str, ranks: Sequence[tuple[str, Result]], ctest_ending: str) -> Result:
    """One test's result, from what each rank reported of it."""
    worst = min((test for _, test in ranks), key=lambda test: _WORST_FIRST.index(test.outcome))
    if worst.outcome not in RED:
        return replace(worst, name=name, output="")
    message = worst.message
    if step.ctest:
        headline = f"{name}: {message or ctest_ending}"
        message = "\n".join([headline, *worst.output.splitlines()[-_OUTPUT_LINES:]])
    if step.ranks:
        red_ranks = [rank for rank, test in ranks if test.outcome == worst.outcome]
        message = f"on rank {', '.join(red_ranks)}: {message}"
    return replace(worst, name=name, message=message)


def judge_tests(step: NativeStep, xml: Path, tests: Sequence[Result], trouble: str | None) -> None:
    """Raise unless a step of tests passed as a whole. `trouble` is how its command ended, if badly."""
    tally = counts(tests)
    if tally["failed"]:
        raise CheckFailed(f"{tally['failed']} of its {len(tests)} tests failed")
    if silent := [str(rank) for rank in range(step.ranks or 1) if not (xml / f"{rank}.xml").exists()]:
        where = f" on rank {', '.join(silent)}" if step.ranks else ""
        raise CheckFailed(f"it {trouble or 'exited with status 0'} and left no XML{where}")
    if not tests:
        raise Inconclusive("it selected no test. Check its filter in suite.yaml against this checkout")
    if tally["errored"]:
        raise Inconclusive(f"{tally['errored']} of its {len(tests)} tests could not run")
    if trouble:
        raise CheckFailed(f"it {trouble}, though its XML lists no failure")
    if not tally["passed"]:
        raise Inconclusive(f"all its {len(tests)} tests were skipped")


def read_figures(patterns: Mapping[str, str], output: str) -> dict[str, float]:
    """The last number that each pattern finds in a benchmark's output. It must be above zero."""
    figures = {}
    for name, pattern in patterns.items():
        found = re.findall(pattern, output)
        last = found[-1] if found else ""
        if not re.fullmatch(r"\d+\.?\d*(e[-+]?\d+)?", last) or float(last) == 0:
            raise Inconclusive(f"it printed no {name} above zero. suite.yaml looks for {pattern}")
        figures[name] = float(last)
    return figures


def stamps(source: Path, pattern: str) -> set[tuple[int, Path]]:
    """The files that match a glob, each with the time of its last change.

    Taken before and after a step, these tell its files from those of an earlier run.
    """
    files = [source / name for name in glob.glob(pattern, root_dir=source)]  # noqa: PTH207 (it may be absolute)
    return {(file.stat().st_ctime_ns, file) for file in files if file.exists()}
