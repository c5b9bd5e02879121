"""Splits cases into shards of about equal length. The same cases and durations always split alike."""

import heapq
from collections.abc import Mapping, Sequence

from enginegate.plan.case import Case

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
