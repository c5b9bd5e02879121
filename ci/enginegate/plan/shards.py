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
_START_SECONDS, _PARAMETERS_A_SECOND = 15, 100_000_000

_Tier = Annotated[Tier, BeforeValidator(one_of(Tier, "tier", {}))]
_Seconds = Annotated[float, Field(ge=0, lt=1e6, strict=True)]


class Durations(Record):
    version: Version = FORMAT_VERSION
    seconds: dict[str, dict[_Tier, dict[str, _Seconds]]] = Field(default_factory=dict)
    """By backend, tier and case id."""

    @classmethod
    def read(cls, suites: Path) -> "Durations":
        if not (path := suites / FILE_NAME).exists():
            return cls()
        try:
            data = json.loads(read_text(path, MAX_BYTES))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}: not valid JSON ({error}). {_FIX}") from None
        return parse(cls, data, lambda keys: f"{path}: {dotted(keys)}".removesuffix(": "))

    def text(self) -> str:
        """A line for each case, so that a rewrite reads well as a diff."""
        whole = {
            backend: {tier: {case: math.ceil(time) for case, time in cases.items()} for tier, cases in tiers.items()}
            for backend, tiers in self.seconds.items()
        }
        seconds = json.dumps(whole, indent=1, sort_keys=True).replace("\n", "\n ")
        return f'{{\n "version": {self.version},\n "seconds": {seconds}\n}}\n'

    def of(self, cases: Sequence[Case], backend: str) -> dict[str, int]:
        """Whole seconds, so that no sum depends on its order or on a Python release."""
        tiers = self.seconds.get(backend, {})
        known: dict[str, float] = {}
        by_model: dict[str, list[float]] = {}
        for case in cases:
            if tier := next((tier for tier in (case.tier, *reversed(TIERS)) if case.id in tiers.get(tier, ())), None):
                known[case.id] = tiers[tier][case.id] * _TIER_COST[case.tier] / _TIER_COST[tier]
                by_model.setdefault(case.model_name, []).append(known[case.id])
        typical = {model: statistics.median(times) for model, times in by_model.items()}
        return {
            case.id: max(1, math.ceil(known.get(case.id, typical.get(case.model_name) or _guess(case))))
            for case in cases
        }


def _guess(case: Case) -> int:
    work = _START_SECONDS + case.shape.parameters // _PARAMETERS_A_SECOND
    return work * _TIER_COST[case.tier] * (2 if case.settings.quantized else 1)


Build = tuple[str, str, str, str]


def build_of(case: Case) -> Build:
    """Cases that agree in this share a converted or quantized checkpoint, or the weights that it is made from."""
    settings = case.settings
    return case.model_name, settings.dtype, settings.quant or "", settings.kv_cache or ""


def build_seconds(cases: Sequence[Case], seconds: Mapping[str, int]) -> dict[Build, int]:
    totals: dict[Build, int] = {}
    for case in cases:
        build = build_of(case)
        totals[build] = totals.get(build, 0) + seconds.get(case.id, 1)
    return totals


def split(cases: Sequence[Case], seconds: Mapping[str, int], count: int) -> list[list[Case]]:
    """The longest build goes first, to the shortest shard. Shards that would be empty come last and are left off."""
    totals = build_seconds(cases, seconds)
    loads = [(0, index) for index in range(min(count, len(totals)))]
    homes = {}
    for build in sorted(totals, key=lambda build: (-totals[build], build)):
        load, homes[build] = loads[0]
        heapq.heapreplace(loads, (load + totals[build], homes[build]))
    shards: list[list[Case]] = [[] for _ in loads]
    for case in cases:
        shards[homes[build_of(case)]].append(case)
    return shards
