"""One measurement: takes rounds until the verdict is clear or the budget is spent, and words the findings."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone

from enginegate.gates.verdict import Finding, GateOutcome
from enginegate.harness.speed import baselines
from enginegate.harness.speed.baselines import FILE, in_force
from enginegate.harness.speed.records import Figure, Key, Measurement, SpeedComparison, TimedRun
from enginegate.harness.speed.statistics import LOOKS, SpeedChange, SpeedOutcome, estimate, overall, paired
from enginegate.harness.speed.workload import BASELINE, ENGINE, MEMORY, Round, sign_of, unit_of

_PRECISE = 0.003
"""A run may become part of a baseline, so one with no verdict goes on until its standard errors are this small."""


@dataclass(kw_only=True)
class MeasurementLoop:
    key: Key
    tolerance: float
    disturbed: str = ""
    history: Sequence[TimedRun] = ()
    against: str = ""
    """Names the other side of interleaved rounds."""
    bias: float = 0.0
    rounds: list[Round] = field(default_factory=list)

    def take_rounds(self, more: Callable[[], list[Round]], seconds: float, looks: Sequence[int] = LOOKS) -> None:
        """The first look is always reached. Where time runs out, that look stands in for the next."""
        deadline = time.monotonic() + (0 if self.disturbed else seconds)
        for look in looks:
            while len(self.rounds) < look and (len(self.rounds) < looks[0] or time.monotonic() < deadline):
                self.rounds += more()
            if time.monotonic() >= deadline or self._enough():
                return

    def measurement(self, peak_gb: float = 0, missing: Sequence[str] = (), commit: str = "") -> Measurement:
        figures, key, notes = self._figures(), self.key, list(missing)
        if peak_gb and not key.server:
            figures[MEMORY] = Figure(value=round(peak_gb, 4))
            notes += [f"{MEMORY} was not compared, because the two engines share the GPU"] * bool(self.against)
        else:
            why = "the server's GPU is out of sight" if key.server else "NVML gave none" if key.gpus else "no GPU ran"
            notes.append(f"{MEMORY} was not measured, because {why}")
        changes = {} if self.disturbed else self._changes(figures)
        comparisons = {name: SpeedComparison.of(change, self.tolerance) for name, change in changes.items()}
        words: list[SpeedOutcome] = [comparison.verdict for comparison in comparisons.values()]
        if blurs := [math.expm1(change.blur) for change in changes.values() if change.too_blurred(self.tolerance)]:
            notes.append(f"nothing can pass, because the accepted runs fix the speed only to within {max(blurs):.1%}")
        for name in baselines.lost(figures, self.history):
            notes.append(f"the baseline has {name}, which this run lacks")
            words.append("cannot tell")
        now = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
        return Measurement(
            key=key,
            run=TimedRun(measured=now, commit=commit, figures=figures),
            rounds=len(self.rounds),
            verdict=overall(words),
            tolerance=self.tolerance,
            against=self.against,
            comparisons=comparisons,
            missing=tuple(notes),
            disturbed=self.disturbed,
            history=tuple(self.history[-baselines.MOST_RUNS :]),
        )

    def _enough(self) -> bool:
        figures = self._figures()
        changes = self._changes(figures).values()
        if overall(change.word(self.tolerance) for change in changes) != "cannot tell":
            return True
        hopeless = all(change.final for change in changes if change.word(self.tolerance) == "cannot tell")
        return hopeless and (bool(self.against) or all(figure.error < _PRECISE for figure in figures.values()))

    def _logs(self, side: str, metric: str) -> list[float]:
        return [math.log(one[side][metric]) for one in self.rounds]

    def _figures(self) -> dict[str, Figure]:
        return {metric: Figure.of(estimate(self._logs(ENGINE, metric))) for metric in self.rounds[0][ENGINE]}

    def _changes(self, figures: Mapping[str, Figure]) -> dict[str, SpeedChange]:
        if not self.against:
            return baselines.changes(figures, self.history)
        metrics, found = self.rounds[0][ENGINE], {}
        for metric in metrics:
            pairs = zip(self._logs(ENGINE, metric), self._logs(BASELINE, metric), strict=True)
            found[metric] = paired([sign_of(metric) * (own - other) for own, other in pairs], len(metrics), self.bias)
        return found


ACCEPT = "enginegate baseline accept REPORT"
_OUTCOMES: Mapping[str, GateOutcome] = {"slower": "failed", "cannot tell": "inconclusive"}
_ENOUGH_RUNS = 5


def findings(measurement: Measurement) -> Iterator[Finding]:
    outcome = _OUTCOMES.get(measurement.verdict, "passed")
    yield Finding("speed", outcome, "; ".join((_headline(measurement), *measurement.missing)))
    for name, figure in measurement.run.figures.items():
        summary, numbers = f"{figure.value:.4g} {unit_of(name)}", {"value": figure.value}
        own: GateOutcome = "passed" if outcome == "passed" else "inconclusive"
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
