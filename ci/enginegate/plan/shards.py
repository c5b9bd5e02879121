"""Splits cases into shards of about equal length, by the times in durations.json.

The same cases and durations always split alike.
"""

import heapq
import json
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field

from enginegate.errors import InputError
from enginegate.plan.case import Case
from enginegate.plan.files import read_text
from enginegate.plan.records import Record, dotted, one_of, parse
from enginegate.plan.schema import FORMAT_VERSION, TIERS, Tier, Version

FILE_NAME = "durations.json"
MAX_BYTES = 2**25
_FIX = "Remove it, and write it again with `enginegate ci durations REPORT`."
_TIER_COST = {"smoke": 1, "pr": 2, "nightly": 4}
"""How long a case is taken to run in each tier, relative to the others."""
_START_SECONDS = 15
"""The part of a guessed time that does not depend on the model."""
_PARAMETERS_A_SECOND = 100_000_000
"""A guessed time grows by a second for each so many of the model's parameters."""
_QUANTIZED_COST = 2
"""A quantized case is guessed to take this many times as long."""

Build = tuple[str, str, str, str]
"""A model's name, dtype, quantization and KV cache format."""
_Tier = Annotated[Tier, BeforeValidator(one_of(Tier, "tier", {}))]
_Seconds = Annotated[float, Field(ge=0, lt=1e6, strict=True)]


class Durations(Record):
    """durations.json: how long each case took when it was last recorded."""

    version: Version = FORMAT_VERSION
    seconds: dict[str, dict[_Tier, dict[str, _Seconds]]] = Field(default_factory=dict)
    """By backend, tier and case id."""

    @classmethod
    def read(cls, suites: Path) -> "Durations":
        path = suites / FILE_NAME
        if not path.exists():
            return cls()
        try:
            data = json.loads(read_text(path, MAX_BYTES))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}: not valid JSON ({error}). {_FIX}") from None
        return parse(cls, data, lambda keys: f"{path}: {dotted(keys)}".removesuffix(": "))

    def text(self) -> str:
        """The file's text. It has a line for each case, so that a rewrite reads well as a diff."""
        whole: dict[str, dict[str, dict[str, int]]] = {}
        for backend, tiers in self.seconds.items():
            whole[backend] = {}
            for tier, cases in tiers.items():
                whole[backend][tier] = {case: math.ceil(time) for case, time in cases.items()}
        seconds = json.dumps(whole, indent=1, sort_keys=True).replace("\n", "\n ")
        return f'{{\n "version": {self.version},\n "seconds": {seconds}\n}}\n'

    def of(self, cases: Sequence[Case], backend: str) -> dict[str, int]:
        """Each case's expected time: its own record, else the median of its model's records, else a guess.

        The times are whole seconds, so that no sum depends on its order or on a Python release.
        """
        tiers = self.seconds.get(backend, {})
        known: dict[str, float] = {}
        by_model: dict[str, list[float]] = {}
        for case in cases:
            recorded = _recorded_seconds(case, tiers)
            if recorded is not None:
                known[case.id] = recorded
                by_model.setdefault(case.model_name, []).append(recorded)
        typical = {model: statistics.median(times) for model, times in by_model.items()}
        expected = {}
        for case in cases:
            seconds = known.get(case.id)
            if seconds is None:
                seconds = typical.get(case.model_name) or _guessed_seconds(case)
            expected[case.id] = max(1, math.ceil(seconds))
        return expected


def _recorded_seconds(case: Case, tiers: Mapping[Tier, Mapping[str, float]]) -> float | None:
    """The case's time in its own tier; else that in the highest tier that has it, scaled to its own."""
    for tier in (case.tier, *reversed(TIERS)):
        if case.id in tiers.get(tier, ()):
            return tiers[tier][case.id] * _TIER_COST[case.tier] / _TIER_COST[tier]
    return None


def _guessed_seconds(case: Case) -> int:
    seconds = _START_SECONDS + case.shape.parameters // _PARAMETERS_A_SECOND
    if case.settings.quantized:
        seconds *= _QUANTIZED_COST
    return seconds * _TIER_COST[case.tier]


def build_of(case: Case) -> Build:
    """Cases that agree in this share a converted or quantized checkpoint, or the weights that it is made from."""
    settings = case.settings
    return case.model_name, settings.dtype, settings.quant or "", settings.kv_cache or ""


def build_seconds(cases: Sequence[Case], seconds: Mapping[str, int]) -> dict[Build, int]:
    """The total time of each build's cases."""
    totals: dict[Build, int] = {}
    for case in cases:
        build = build_of(case)
        totals[build] = totals.get(build, 0) + seconds.get(case.id, 1)
    return totals


def split(cases: Sequence[Case], seconds: Mapping[str, int], count: int) -> list[list[Case]]:
    """Divide the cases into at most `count` shards, keeping those of one build together.

    The longest build goes first, to the shortest shard. Shards that would be empty come last and are left off.
    """
    totals = build_seconds(cases, seconds)
    loads = [(0, index) for index in range(min(count, len(totals)))]  # a heap of each shard's seconds and index
    shard_of_build = {}
    for build in sorted(totals, key=lambda build: (-totals[build], build)):
        load, shortest = loads[0]
        shard_of_build[build] = shortest
        heapq.heapreplace(loads, (load + totals[build], shortest))
    shards: list[list[Case]] = [[] for _ in loads]
    for case in cases:
        shards[shard_of_build[build_of(case)]].append(case)
    return shards
