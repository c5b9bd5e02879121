"""Sets two runs side by side: changed outcomes, lost coverage, and how fidelity and speed moved.

The moved figures inform, and decide nothing.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from enginegate.report.compare_pairs import pair_cases, renamed
from enginegate.report.results import RED, Result, RunVerdict

ResultPair = tuple[Result, Result]

ABSENT = "absent"
"""Stands for the outcome of a check that a run does not have."""
KINDS = ("new_failures", "lost_coverage", "fixed", "still_failing", "gained_coverage")
"""The ways in which an outcome can change. docs/compare.md defines each."""
FIDELITY_FACTOR = 1.5
SPEED_FACTOR = 1.25
"""A figure is shown when it moves by its factor or more."""
LEAST_RATIO = 0.1
"""An error this far below its control's is rounding, which moves by orders of magnitude in FP32."""
LEAST_SECONDS = 1.0
"""A smaller difference in a case's whole time is start-up noise."""
_LOWER_IS_BETTER = ("cost", "sensitivity", "smallest_change")
"""The figures of any gate that are compared as they are."""
_JUDGED = ("passed", "failed")
_WHOLE_TIME = "seconds, with builds"


@dataclass(frozen=True)
class OutcomeChange:
    """One check that is listed under one of KINDS."""

    case: str
    check: str
    a: str
    b: str
    """The check's outcome in each run, or `absent`."""
    detail: str = ""


@dataclass(frozen=True)
class Move:
    """One figure, as run A and run B measured it."""

    case: str
    check: str
    """Empty for a figure of the whole case."""
    measure: str
    a: float
    b: float
    moved: bool
    """Far enough to be shown."""


@dataclass(frozen=True)
class Comparison:
    """How run B differs from its baseline, run A."""

    changes: dict[str, list[OutcomeChange]]
    """Under each of KINDS."""
    unchanged: int
    judged_in_both: int
    """Checks that passed or failed in both runs."""
    fidelity: list[Move]
    speed: list[Move]
    paired: dict[str, str]
    """The cases of A that B has under another id, by which they are listed here."""

    @property
    def verdict(self) -> RunVerdict:
        if self.changes["new_failures"] or self.changes["lost_coverage"]:
            return "failed"
        return "passed" if self.judged_in_both else "inconclusive"


def compare(run_a: Sequence[Result], run_b: Sequence[Result], asked: Sequence[Sequence[str]] = ()) -> Comparison:
    """`asked` holds what the user gave to each --pair."""
    paired = pair_cases(run_a, run_b, asked)
    in_a = _by_check(renamed(run_a, paired))
    in_b = _by_check(run_b)
    changes: dict[str, list[OutcomeChange]] = {kind: [] for kind in KINDS}
    unchanged = 0
    for key, latest in (in_a | in_b).items():
        a = in_a.get(key)
        b = in_b.get(key)
        kind, detail = _change(a, b)
        if kind:
            changes[kind].append(OutcomeChange(_case_of(latest), latest.name, _outcome(a), _outcome(b), detail))
        else:
            unchanged += 1
    pairs = [(in_a[key], in_b[key]) for key in in_a if key in in_b]
    judged = sum(a.outcome in _JUDGED and b.outcome in _JUDGED for a, b in pairs)
    return Comparison(changes, unchanged, judged, list(_fidelity_moves(pairs)), list(_speed_moves(pairs)), paired)


def _by_check(results: Sequence[Result]) -> dict[tuple[str, str, str], Result]:
    return {(result.suite, result.classname, result.name): result for result in results}


def _case_of(result: Result) -> str:
    return str(result.facts.get("case") or result.classname or result.suite)


def _outcome(result: Result | None) -> str:
    return result.outcome if result else ABSENT


def _change(a: Result | None, b: Result | None) -> tuple[str | None, str]:
    """Which of KINDS a check belongs under, if any, and why."""
    if a and b and a.outcome == b.outcome == "passed":
        lost = list(_newly_unreached(a, b))
        if lost:
            return "lost_coverage", f"not reached: {'; '.join(lost)}"
    if (
        a
        and b
        and (a.outcome, b.outcome) == ("passed", "skipped")
        and _unreached(b)
        and not any(_newly_unreached(a, b))
    ):
        return None, ""  # release 3931daf passed a check that had missed the thing that it is named for
    detail = b.message if b else ""
    return _kind(_outcome(a), _outcome(b)), detail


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
        if name not in before:
            yield text
            continue
        earlier_start, _ = before[name]
        if start < earlier_start:
            yield text


def _unreached(result: Result) -> dict[str, tuple[int, str]]:
    """The boundaries that a check's probes did not reach: where each starts, and its whole text.

    Each is named without the backend's own reason. One that starts at a position is known by where it starts.
    """
    found: dict[str, tuple[int, str]] = {}
    for text in _unreached_items(result):
        if span := re.fullmatch(r"positions from (\d+) to \d+", text):
            name = "positions"
            entry = (int(span[1]), text)
        else:
            name = text.partition(" (")[0]
            entry = (0, text)
        found[name] = min(entry, found.get(name, entry))
    return found


def _unreached_items(result: Result) -> Iterator[str]:
    """A pass lists them in a finding, and a check that was skipped for them lists them in its reason."""
    for finding in result.facts.get("findings", ()):
        if finding["gate"] == "not reached":
            yield from finding.get("details") or _split(finding["summary"])
    if result.outcome == "skipped" and (listed := re.match(r"(?i)not reached: (.+)", result.message)):
        yield from _split(listed[1])


def _split(listing: str) -> list[str]:
    """Split at each semicolon outside brackets."""
    return re.split(r"; (?![^(]*\))", listing)


def _fidelity_moves(pairs: Sequence[ResultPair]) -> Iterator[Move]:
    for a, b in pairs:
        figures_b = _fidelity(b)
        for measure, before in _fidelity(a).items():
            if measure in figures_b:
                after = figures_b[measure]
                noise = measure.endswith("/control") and max(before, after) < LEAST_RATIO
                moved = _apart(before, after, FIDELITY_FACTOR) and not noise
                yield Move(_case_of(b), b.name, measure, before, after, moved)


def _fidelity(result: Result) -> dict[str, float]:
    """A check's fidelity figures. It may judge several runs; the worst of each figure stands for it.

    The error counts as a multiple of its own control's, because backends measure it from different references.
    """
    worst: dict[str, float] = {}
    for finding in result.facts.get("findings", ()):
        figures = finding["figures"]
        measured = {name: figures[name] for name in _LOWER_IS_BETTER if name in figures}
        if "error" in figures and figures.get("control"):
            measured["error/control"] = figures["error"] / figures["control"]
        for name, value in measured.items():
            if 0 <= value < math.inf:
                measure = f"{finding['gate']} {name}"
                worst[measure] = max(value, worst.get(measure, 0))
    return worst


def _speed_moves(pairs: Sequence[ResultPair]) -> Iterator[Move]:
    """One figure a case, from the checks that passed in both runs."""
    cases: dict[str, list[ResultPair]] = {}
    for a, b in pairs:
        if a.outcome == b.outcome == "passed":
            cases.setdefault(_case_of(b), []).append((a, b))
    for case, passed in cases.items():
        measure, before, after = _best_timing(passed)
        if 0 < before < math.inf and 0 < after < math.inf:
            noise = measure == _WHOLE_TIME and abs(after - before) < LEAST_SECONDS
            moved = _apart(before, after, SPEED_FACTOR) and not noise
            yield Move(case, "", measure, before, after, moved)


def _best_timing(pairs: Sequence[ResultPair]) -> tuple[str, float, float]:
    """The best measure of speed that both runs have, and its value in each."""
    if timed := [(a, b) for a, b in pairs if _is_timed(a) and _is_timed(b)]:
        timed_a, timed_b = zip(*timed, strict=True)
        return "engine tokens/s", _engine_rate(timed_a), _engine_rate(timed_b)
    for a, b in pairs:
        if _benchmark_rate(a) and _benchmark_rate(b):
            return "benchmark tokens/s", _benchmark_rate(a), _benchmark_rate(b)
    return _WHOLE_TIME, sum(a.seconds for a, _ in pairs), sum(b.seconds for _, b in pairs)


def _is_timed(result: Result) -> bool:
    return bool(result.facts.get("engine_seconds") and result.facts.get("generated_tokens"))


def _engine_rate(results: Sequence[Result]) -> float:
    tokens = sum(result.facts["generated_tokens"] for result in results)
    seconds = sum(result.facts["engine_seconds"] for result in results)
    return tokens / seconds


def _benchmark_rate(result: Result) -> float:
    rates = [finding["figures"].get("tokens_per_second", 0) for finding in result.facts.get("findings", ())]
    return float(max(rates, default=0))


def _apart(a: float, b: float, factor: float) -> bool:
    return a != b and max(a, b) >= factor * min(a, b)
