"""baselines.json in the suites folder: every accepted run of each case, by hardware."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import Field

from enginegate.errors import InputError
from enginegate.harness.speed.records import Figure, Key, Measurement, TimedRun
from enginegate.harness.speed.statistics import SpeedChange, against_runs
from enginegate.plan.records import Record, dotted, parse
from enginegate.plan.schema import FORMAT_VERSION, Version

FILE = "baselines.json"
MOST_RUNS = 30
"""A baseline is no more than this many of its latest runs."""


class Baseline(Record):
    key: Key
    runs: Annotated[tuple[TimedRun, ...], Field(min_length=1)]


class Baselines(Record):
    version: Version = FORMAT_VERSION
    baselines: tuple[Baseline, ...] = ()

    @classmethod
    def read(cls, suites: Path) -> "Baselines":
        path = suites / FILE
        try:
            data = json.loads(path.read_bytes())
        except FileNotFoundError:
            return cls()
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"{path}: cannot be read ({error}). Restore it from version control.") from None
        return parse(cls, data, lambda keys: f"{path}: {dotted(keys)}".rstrip(": "))

    def write(self, suites: Path) -> None:
        path, draft = suites / FILE, suites / f".{FILE}.new"
        try:
            draft.write_text(self.model_dump_json(indent=1) + "\n", encoding="utf-8")
            draft.replace(path.resolve())
        except OSError as error:
            raise InputError(f"{path}: cannot be written ({error.strerror}).") from None

    def history(self, key: Key) -> tuple[TimedRun, ...]:
        """A merge of two branches may have left a key twice."""
        return tuple(run for baseline in self.baselines if baseline.key == key for run in baseline.runs)

    def accept(self, measurements: Sequence[Measurement], fresh: bool = False) -> "Baselines":
        """A run that is slower or faster than its baseline starts a new one, which the others given here then join."""
        histories = {baseline.key: self.history(baseline.key) for baseline in self.baselines}
        for key in dict.fromkeys(measurement.key for measurement in measurements):
            history = histories.get(key, ())
            known = {run.measured for run in history}
            new = {m.run.measured: m for m in measurements if m.key == key and m.run.measured not in known}
            moved = fresh or any(_moved(measurement, history) for measurement in new.values())
            runs = [new[when].run for when in sorted(new)]
            histories[key] = history + tuple(
                run.model_copy(update={"restarts": moved and not index}) for index, run in enumerate(runs)
            )
        ordered = sorted(histories, key=lambda key: key.model_dump_json())
        return Baselines(baselines=tuple(Baseline(key=key, runs=histories[key]) for key in ordered))


def in_force(history: Sequence[TimedRun]) -> Sequence[TimedRun]:
    start = max((index for index, run in enumerate(history) if run.restarts), default=0)
    return history[start:][-MOST_RUNS:]


def changes(figures: Mapping[str, Figure], history: Sequence[TimedRun]) -> dict[str, SpeedChange]:
    """Of the metrics that the baseline has."""
    runs = in_force(history)
    earlier = {name: [run.figures[name].cost(name).mean for run in runs if name in run.figures] for name in figures}
    return {name: against_runs(figures[name].cost(name), past, len(figures)) for name, past in earlier.items() if past}


def lost(figures: Mapping[str, Figure], history: Sequence[TimedRun]) -> list[str]:
    return sorted({name for run in in_force(history) for name in run.figures} - set(figures))


def _moved(measurement: Measurement, history: Sequence[TimedRun]) -> bool:
    found = changes(measurement.run.figures, history).values()
    # Whoever accepts a run vouches for it, so a gain counts against a blurred baseline too.
    words = {replace(change, blur=0).word(measurement.tolerance) for change in found}
    return bool(words & {"slower", "faster"} or lost(measurement.run.figures, history))
