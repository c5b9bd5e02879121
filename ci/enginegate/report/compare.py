"""Sets two runs side by side: changed outcomes, lost coverage, and how fidelity and speed moved.

The moved figures inform, and decide nothing.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from enginegate.report.results import RED, Result, RunVerdict

ResultPair = tuple[Result, Result]
FIDELITY_FACTOR = 1.5
SPEED_FACTOR = 1.25
LEAST_RATIO = 0.1
"""An error this far below its control's is rounding, which moves by orders of magnitude in FP32."""
LEAST_SECONDS = 1.0
"""A smaller difference in a case's whole time is start-up noise."""


@dataclass(frozen=True)
class Move:
    case: str
    check: str
    """Empty for a figure of the whole case."""
    measure: str
    a: float
    b: float
    moved: bool
    """Far enough to be shown."""


def case_of(result: Result) -> str:
    return str(result.facts.get("case") or result.classname or result.suite)


def fidelity_moves(pairs: Sequence[ResultPair]) -> Iterator[Move]:
    for a, b in pairs:
        before, after = _fidelity(a), _fidelity(b)
        for measure in (measure for measure in before if measure in after):
            values = before[measure], after[measure]
            noise = measure.endswith("/control") and max(values) < LEAST_RATIO
            yield Move(case_of(b), b.name, measure, *values, _apart(*values, FIDELITY_FACTOR) and not noise)


def _fidelity(result: Result) -> dict[str, float]:
    """A check may judge several runs; the worst of each figure stands for it.

    The error counts as a multiple of its own control's, because backends measure it from different references.
    """
    worst: dict[str, float] = {}
    for finding in result.facts.get("findings", ()):
        figures = finding["figures"]
        measured = {name: figures[name] for name in ("cost", "sensitivity") if name in figures}
        if "error" in figures and figures.get("control"):
            measured["error/control"] = figures["error"] / figures["control"]
        for name, value in measured.items():
            if 0 <= value < math.inf:
                measure = f"{finding['gate']} {name}"
                worst[measure] = max(value, worst.get(measure, 0))
    return worst


def speed_moves(pairs: Sequence[ResultPair]) -> Iterator[Move]:
    """One figure a case, from the checks that passed in both runs, on the best timing that both have."""
    cases: dict[str, list[ResultPair]] = {}
    for a, b in pairs:
        if a.outcome == b.outcome == "passed":
            cases.setdefault(case_of(b), []).append((a, b))
    for case, both in cases.items():
        if timed := [pair for pair in both if all(map(_timed, pair))]:
            measure, (before, after) = "engine tokens/s", map(_rate, zip(*timed, strict=True))
        elif marked := [pair for pair in both if all(map(_benchmark, pair))]:
            measure, (before, after) = "benchmark tokens/s", map(_benchmark, marked[0])
        else:
            measure, (before, after) = "seconds, with builds", map(_seconds, zip(*both, strict=True))
        if 0 < before < math.inf and 0 < after < math.inf:
            noise = not timed and not marked and abs(after - before) < LEAST_SECONDS
            yield Move(case, "", measure, before, after, _apart(before, after, SPEED_FACTOR) and not noise)


def _timed(result: Result) -> bool:
    return bool(result.facts.get("engine_seconds") and result.facts.get("generated_tokens"))


def _rate(results: Sequence[Result]) -> float:
    return float(sum(r.facts["generated_tokens"] for r in results) / sum(r.facts["engine_seconds"] for r in results))


def _seconds(results: Sequence[Result]) -> float:
    return sum(result.seconds for result in results)


def _benchmark(result: Result) -> float:
    return float(max((f["figures"].get("tokens_per_second", 0) for f in result.facts.get("findings", ())), default=0))


def _apart(a: float, b: float, factor: float) -> bool:
    return a != b and max(a, b) >= factor * min(a, b)


ABSENT = "absent"
KINDS = ("new_failures", "lost_coverage", "fixed", "still_failing", "gained_coverage")
_JUDGED = ("passed", "failed")


@dataclass(frozen=True)
class OutcomeChange:
    case: str
    check: str
    a: str
    b: str
    """The check's outcome in each run, or `absent`."""
    detail: str = ""


@dataclass(frozen=True)
class Comparison:
    changes: dict[str, list[OutcomeChange]]
    """Under each of KINDS."""
    unchanged: int
    judged_in_both: int
    """Checks that passed or failed in both runs."""
    fidelity: list[Move]
    speed: list[Move]

    @property
    def verdict(self) -> RunVerdict:
        if self.changes["new_failures"] or self.changes["lost_coverage"]:
            return "failed"
        return "passed" if self.judged_in_both else "inconclusive"


def compare(run_a: Sequence[Result], run_b: Sequence[Result]) -> Comparison:
    first, second = ({(r.suite, r.classname, r.name): r for r in run} for run in (run_a, run_b))
    changes: dict[str, list[OutcomeChange]] = {kind: [] for kind in KINDS}
    unchanged = 0
    for key, latest in (first | second).items():
        a, b = first.get(key), second.get(key)
        before, after = (result.outcome if result else ABSENT for result in (a, b))
        kind, detail = _kind(before, after), b.message if b else ""
        if a and b and before == after == "passed" and (lost := list(_newly_unreached(a, b))):
            kind, detail = "lost_coverage", f"not reached: {'; '.join(lost)}"
        if kind:
            changes[kind].append(OutcomeChange(case_of(latest), latest.name, before, after, detail))
        else:
            unchanged += 1
    pairs = [(first[key], second[key]) for key in first if key in second]
    judged = sum(a.outcome in _JUDGED and b.outcome in _JUDGED for a, b in pairs)
    return Comparison(changes, unchanged, judged, list(fidelity_moves(pairs)), list(speed_moves(pairs)))


def _kind(a: str, b: str) -> str | None:
    if b == "failed":
        return "still_failing" if a == "failed" else "new_failures"
    if a == "passed":
        return None if b == "passed" else "lost_coverage"
    if b == "passed":
        return "fixed" if a in RED else "gained_coverage"
    if b == "errored":
        return "still_failing" if a in RED else "new_failures"
    # A failure that is no longer looked for has not been fixed.
    return "lost_coverage" if a == "failed" else None


def _newly_unreached(a: Result, b: Result) -> Iterator[str]:
    before = _unreached(a)
    for name, (start, text) in _unreached(b).items():
        if name not in before or start < before[name][0]:
            yield text


def _unreached(result: Result) -> dict[str, tuple[int, str]]:
    """Each boundary without the backend's own reason. One that starts at a position is known by where it starts."""
    found: dict[str, tuple[int, str]] = {}
    for finding in result.facts.get("findings", ()):
        for text in re.split(r"; (?![^(]*\))", finding["summary"]) if finding["gate"] == "not reached" else ():
            span = re.fullmatch(r"positions from (\d+) to \d+", text)
            name, entry = ("positions", (int(span[1]), text)) if span else (text.partition(" (")[0], (0, text))
            found[name] = min(entry, found.get(name, entry))
    return found
