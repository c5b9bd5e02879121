"""Takes rounds until the verdict is clear or the budget is spent, and words the result. It starts nothing itself."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from enginegate.gates.verdict import Finding, Outcome
from enginegate.speed.baselines import FILE, in_force
from enginegate.speed.records import Figure, Measurement
from enginegate.speed.statistics import LOOKS, Change, estimate, overall, paired
from enginegate.speed.track import BASELINE, ENGINE, Round
from enginegate.speed.workload import sign_of, unit_of

ACCEPT = "enginegate baseline accept REPORT"
_OUTCOMES: Mapping[str, Outcome] = {"slower": "failed", "cannot tell": "inconclusive"}
_ENOUGH_RUNS = 5


def take_rounds(
    more: Callable[[], list[Round]], enough: Callable[[list[Round]], bool], seconds: float, looks: Sequence[int] = LOOKS
) -> list[Round]:
    """The first look is always reached. Where time runs out, that look stands in for the next."""
    rounds: list[Round] = []
    deadline = time.monotonic() + seconds
    for look in looks:
        while len(rounds) < look and (len(rounds) < looks[0] or time.monotonic() < deadline):
            rounds += more()
        if time.monotonic() >= deadline or enough(rounds):
            break
    return rounds


def decided(changes: Mapping[str, Change], tolerance: float) -> bool:
    words = {name: change.word(tolerance) for name, change in changes.items()}
    unclear = [changes[name] for name, word in words.items() if word == "cannot tell"]
    return overall(words.values()) == "slower" or all(change.final for change in unclear)


def figures_of(rounds: Sequence[Round]) -> dict[str, Figure]:
    return {name: Figure.of(estimate([math.log(one[ENGINE][name]) for one in rounds])) for name in rounds[0][ENGINE]}


def paired_changes(rounds: Sequence[Round], bias: float) -> dict[str, Change]:
    names = rounds[0][ENGINE]
    ratios = {name: [math.log(one[ENGINE][name] / one[BASELINE][name]) for one in rounds] for name in names}
    return {name: paired([sign_of(name) * log for log in logs], len(names), bias) for name, logs in ratios.items()}


def findings(measurement: Measurement) -> Iterator[Finding]:
    outcome = _OUTCOMES.get(measurement.verdict, "passed")
    yield Finding("speed", outcome, "; ".join((_headline(measurement), *measurement.missing)))
    for name, figure in measurement.run.figures.items():
        summary, numbers = f"{figure.value:.4g} {unit_of(name)}", {"value": figure.value}
        own: Outcome = "passed" if outcome == "passed" else "inconclusive"
        if comparison := measurement.comparisons.get(name):
            summary += f", {comparison.verdict}: worse by {comparison}"
            numbers |= {"change": comparison.change, "low": comparison.low, "high": comparison.high}
            own = _OUTCOMES.get(comparison.verdict, "passed")
        yield Finding(name, own, summary if comparison else f"{summary}, not compared", numbers)


def _headline(measurement: Measurement) -> str:
    key, runs, tolerance = measurement.key, len(in_force(measurement.history)), f"{100 * measurement.tolerance:g}%"
    if measurement.disturbed:
        return f"cannot tell, because {measurement.disturbed}"
    if not measurement.against and not runs:
        return (
            f"nothing was compared, because {FILE} has no baseline for this case and workload on {key.hardware()}. "
            f"To make this run one: {ACCEPT}"
        )
    stored = f"the stored baseline of {runs} run{'s' * (runs != 1)}"
    said = f"{measurement.verdict}, against {measurement.against or stored}, in {measurement.rounds} rounds"
    said += f" of {key.workload}"
    if measurement.verdict == "cannot tell":
        few = not measurement.against and runs < _ENOUGH_RUNS
        advice = f"Accept more runs ({ACCEPT})" if few else "Use a quieter machine, more seconds"
        return f"{said}. A loss of {tolerance} is neither shown nor ruled out. {advice} or a wider tolerance"
    if measurement.verdict == "slower":
        return said + f". If that is meant: {ACCEPT}" * (not measurement.against)
    return f"{said}. A loss of {tolerance} would not have passed"
