"""A measurement as the findings of a check."""

from collections.abc import Iterator, Mapping

from enginegate.gates.verdict import Finding, Outcome
from enginegate.speed.baselines import FILE, in_force
from enginegate.speed.records import Measurement
from enginegate.speed.workload import unit_of

ACCEPT = "enginegate baseline accept REPORT"
_OUTCOMES: Mapping[str, Outcome] = {"slower": "failed", "cannot tell": "inconclusive"}
_ENOUGH_RUNS = 5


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
