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
_CTEST_ENDING = re.compile(
    r"(?m)^ *\d+/\d+ Test +#\d+: (.+?) \.*(?:\*\*\*)?((?:Exception|Timeout|Subprocess).*?) +[\d.]+ sec$"
)


def read_tests(step: NativeStep, xml: Path, log: Path) -> list[Result]:
    """One result for each test. Under mpirun, it is the worst that any rank saw."""
    seen: dict[str, list[tuple[str, Result]]] = {}
    for file in sorted(xml.glob("*.xml")):
        for test in read_junit(file):
            name = test.name if step.ctest else f"{test.classname}.{test.name}"
            seen.setdefault(name, []).append((file.stem, test))
    endings = dict(_CTEST_ENDING.findall(log.read_text(errors="replace"))) if step.ctest else {}
    tests = []
    for name, ranks in seen.items():
        worst = min((test for _, test in ranks), key=lambda test: _WORST_FIRST.index(test.outcome))
        red = worst.outcome in RED
        message = worst.message
        if red and step.ctest:
            # ctest's XML has the test's output, but only its console tells a crash from a failure.
            headline = f"{name}: {message or endings.get(name, 'Failed')}"
            message = "\n".join([headline, *worst.output.splitlines()[-_OUTPUT_LINES:]])
        if red and step.ranks:
            message = f"on rank {', '.join(rank for rank, t in ranks if t.outcome == worst.outcome)}: {message}"
        tests.append(replace(worst, name=name, message=message, output=worst.output if red else ""))
    return tests


def judge_tests(step: NativeStep, xml: Path, tests: Sequence[Result], trouble: str | None) -> None:
    """The step as a whole. `trouble` is how its command ended, if badly."""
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
    figures = {}
    for name, pattern in patterns.items():
        found = re.findall(pattern, output)
        if not found or not re.fullmatch(r"\d+\.?\d*(e[-+]?\d+)?", found[-1]) or float(found[-1]) == 0:
            raise Inconclusive(f"it printed no {name} above zero. suite.yaml looks for {pattern}")
        figures[name] = float(found[-1])
    return figures


def stamps(source: Path, pattern: str) -> set[tuple[int, Path]]:
    """Taken before and after a step, these tell its files from those of an earlier run."""
    files = [source / name for name in glob.glob(pattern, root_dir=source)]  # noqa: PTH207 (it may be absolute)
    return {(file.stat().st_ctime_ns, file) for file in files if file.exists()}
