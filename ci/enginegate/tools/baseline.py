"""`enginegate baseline`: takes the timings of reports as the speed gate's baselines."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from enginegate.errors import InputError
from enginegate.harness.speed.baselines import Baselines, in_force
from enginegate.harness.speed.records import Key, Measurement, TimedRun
from enginegate.plan.records import dotted, parse
from enginegate.report.summary import read_summary


@dataclass(frozen=True)
class Accepted:
    """What accepting some timings did to one baseline."""

    key: Key
    new_runs: Sequence[TimedRun]
    """Empty if the baseline had them already."""
    runs_in_force: int


def read_measurements(reports: Sequence[Path], keyword: str) -> list[Measurement]:
    """The timings in some reports, of the cases whose id contains `keyword`."""
    found = [measurement for report in reports for measurement in _measurements(report)]
    # An interleaved engine shares its caches and its GPU with another, so its figures are no baseline.
    return [measurement for measurement in found if not measurement.against and keyword in measurement.key.case]


def accept(before: Baselines, measurements: Sequence[Measurement], suites: Path, fresh: bool) -> list[Accepted]:
    """Add the undisturbed timings to `before`, and write the result to the suites folder."""
    usable = [measurement for measurement in measurements if not measurement.disturbed]
    if not usable:
        raise InputError(
            "no timing here can become a baseline. Give the report of an undisturbed test that calls "
            "speed.against_stored(), as `enginegate run perf` has, and check any -k."
        )
    after = before.accept(usable, fresh)
    after.write(suites)
    accepted = []
    for key in dict.fromkeys(measurement.key for measurement in usable):
        history = after.history(key)
        new_runs = history[len(before.history(key)) :]
        accepted.append(Accepted(key, new_runs, len(in_force(history))))
    return accepted


def _measurements(report: Path) -> list[Measurement]:
    found = []
    for result in read_summary(report):
        records = result.facts["speed"]
        if isinstance(records, list):
            found += [parse(Measurement, record, lambda keys: f"{report}: speed.{dotted(keys)}") for record in records]
    return found
