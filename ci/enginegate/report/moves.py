"""How the figures of fidelity and speed moved between two runs. They inform, and decide nothing."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from enginegate.report.model import Result

Pair = tuple[Result, Result]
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


def fidelity_moves(pairs: Sequence[Pair]) -> Iterator[Move]:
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


def speed_moves(pairs: Sequence[Pair]) -> Iterator[Move]:
    """One figure a case, from the checks that passed in both runs, on the best timing that both have."""
    cases: dict[str, list[Pair]] = {}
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
