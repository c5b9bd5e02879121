"""Expands suites into the cases of one tier, for one backend."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from enginegate.errors import InputError, unknown
from enginegate.plan.case import Case, LeftOut
from enginegate.plan.machine import Machine, Needs
from enginegate.plan.placement import smallest_tp
from enginegate.plan.schema import Model, Tier
from enginegate.plan.settings import Settings
from enginegate.plan.shape import Shape
from enginegate.plan.shards import Durations, split
from enginegate.plan.suite import AUTO, Cell, Suite, is_native, read_catalogue, suite_names

T = TypeVar("T")
_PLAIN = Settings()


def shard_of(items: Sequence[T], index: int, count: int) -> list[T]:
    """Shard `index` of `count`, from 1: a run of neighbours. For steps, which have no durations."""
    total = len(items)
    return list(items[-(-total * (index - 1) // count) : -(-total * index // count)])


@dataclass(frozen=True)
class SetAside:
    """A case of the tier that this run does not start, and reports as skipped."""

    case: Case
    reason: str


@dataclass
class Plan:
    suites: dict[str, Path] = field(default_factory=dict)
    cases: list[Case] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    set_aside: list[SetAside] = field(default_factory=list)
    partial: frozenset[str] = frozenset()
    """The suites that have more cases in other jobs. Only a merged report can say that they were not tested."""
    parallel: set[str] = field(default_factory=set)
    """The suites whose cases may run side by side."""
    backend: str = ""
    durations: Durations = field(default_factory=Durations)
    digest: str | None = None
    """In a shard, of the whole plan."""
    notes: list[str] = field(default_factory=list)

    def seconds(self) -> dict[str, int]:
        return self.durations.of(self.cases, self.backend)

    def suites_of(self, cases: Sequence[Case]) -> dict[str, Path]:
        return {case.suite: self.suites[case.suite] for case in cases}

    def shard(self, index: int, count: int) -> "Plan":
        """Counting from 1. The first also answers for the suites with no case, and for what is set aside."""
        shards = split(self.cases, self.seconds(), count)
        cases = shards[index - 1] if index <= len(shards) else []
        own = {case.id for case in cases}
        plan = replace(self, partial=self.partial | {case.suite for case in self.cases if case.id not in own})
        return (
            plan._with(cases) if index == 1 else replace(plan, suites=self.suites_of(cases), cases=cases, set_aside=[])
        )

    def without(self, reasons: Mapping[str, str]) -> "Plan":
        """Set aside the cases with these ids."""
        aside = [SetAside(case, reasons[case.id]) for case in self.cases if case.id in reasons]
        plan = self._with([case for case in self.cases if case.id not in reasons])
        return replace(plan, set_aside=self.set_aside + aside)

    def _with(self, cases: list[Case]) -> "Plan":
        emptied = self.suites_of(self.cases).keys() - self.suites_of(cases).keys()
        return replace(
            self, suites={name: path for name, path in self.suites.items() if name not in emptied}, cases=cases
        )


class Planner:
    def __init__(
        self,
        folder: Path,
        *,
        tier: Tier,
        backend: str,
        machine: Machine,
        shape_of: Callable[[Model], Shape],
        unsupported: Callable[[Shape, Settings], str | None],
    ) -> None:
        self._folder, self._tier, self._backend, self._machine = folder, tier, backend, machine
        self._shape_of, self._unsupported = shape_of, unsupported
        self._shapes: dict[str, Shape] = {}

    @cached_property
    def _models(self) -> dict[str, Model]:
        return read_catalogue(self._folder)

    def plan(self, names: Sequence[str] = ()) -> Plan:
        known = suite_names(self._folder)
        if not known:
            raise InputError(f"{self._folder} holds no suite. Add a folder with a suite.yaml and a test_*.py.")
        plan = Plan(backend=self._backend, durations=Durations.read(self._folder))
        for name in dict.fromkeys(names or known):
            if name not in known:
                raise InputError(unknown("suite", name, known))
            if is_native(self._folder / name):
                continue
            suite = Suite(self._folder / name, self._models)
            if suite.spec.only_when_named and not names:
                plan.notes.append(f"the {name} suite is not included: it runs only when it is named")
                continue
            plan.suites[name] = suite.folder
            plan.parallel |= {name} if suite.spec.parallel else set()
            self._add(suite, plan)
        return plan

    def _add(self, suite: Suite, plan: Plan) -> None:
        cases: dict[str, Case] = {}
        left_out: dict[str, LeftOut] = {}

        def admitted(case: Case, impossible: str | None) -> bool:
            if reason := impossible or self._unsupported(case.shape, case.settings):
                left_out[case.id] = LeftOut(case.id, reason)
            return reason is None

        def keep(case: Case) -> None:
            twin = cases.get(case.id)
            cases[case.id] = replace(twin, needs=twin.needs | case.needs) if twin else case

        for index, cell, needs in suite.smoke(self._backend):
            case, impossible = self._case(suite, cell, needs)
            if impossible:
                raise suite.file.error(("smoke", index), f"{case.id} is impossible: {impossible}.")
            if admitted(case, None):
                keep(case)
        for matrix in suite.matrices(self._tier, self._backend):
            legal: dict[tuple[object, ...], Case] = {}
            for cell, needs in matrix:
                case, impossible = self._case(suite, cell, needs)
                if admitted(case, impossible):
                    legal.setdefault(tuple(cell.values()), case)
            rows = list(legal)
            for index in cover_pairs(rows) if self._tier == "pr" else range(len(rows)):
                keep(legal[rows[index]])
        # In this order, neighbours share a model and so a loaded reference.
        plan.cases += sorted(cases.values(), key=lambda case: case.id)
        plan.left_out += left_out.values()

    def _case(self, suite: Suite, cell: Cell, needs: Needs) -> tuple[Case, str | None]:
        values = dict(cell)
        name = values.pop("model")
        model = self._models[name]
        if name not in self._shapes:
            self._shapes[name] = model.shape or self._shape_of(model)
        shape, automatic = self._shapes[name], values["tp"] == AUTO
        settings = _PLAIN.model_copy(update=values | {"tp": 1} if automatic else values)
        case_id = f"{suite.name}-{name}-{settings.label()}" + "-tp_auto" * automatic
        impossible = None
        if automatic:
            tp = smallest_tp(shape, settings, self._machine)
            settings = settings.replace(tp=tp or 1)
            impossible = None if tp else "no legal TP makes the weights fit this machine's GPUs"
        case = Case(
            id=case_id,
            suite=suite.name,
            model_name=name,
            model=model,
            shape=shape,
            settings=settings,
            tier=self._tier,
            needs=needs | model.needs,
            timeout=suite.spec.timeout,
            quality_budget=suite.spec.quality_budget,
            prompts=suite.prompts,
            server=suite.spec.server,
            tasks=suite.tasks(name, self._tier),
        )
        return case, impossible or shape.impossible(settings)


def cover_pairs(rows: Sequence[Sequence[Hashable]]) -> list[int]:
    """Indices of the chosen rows, in order. Greedy, and the same for the same input."""
    import numpy as np  # only the pr tier pays for this import

    if not rows:
        return []
    codes = []
    for column in zip(*rows, strict=True):
        seen: dict[Hashable, int] = {}
        codes.append(np.array([seen.setdefault(value, len(seen)) for value in column]))
    varying = [column for column in codes if column.any()]
    if len(varying) < 3:
        return list(range(len(rows)))

    # pairs[r] numbers the pairs that row r holds; no two column pairs share a number.
    blocks, count = [], 0
    for left, right in itertools.combinations(varying, 2):
        blocks.append(count + left * (right.max() + 1) + right)
        count = blocks[-1].max() + 1
    pairs = np.stack(blocks, axis=1)
    # Pairs that few rows hold go first, or each would cost a row of its own at the end.
    holders = np.bincount(pairs.ravel())
    worth = np.where(holders > 0, 2**20 + 2**20 * holders[holders > 0].min() // np.maximum(holders, 1), 0)
    # A pair is taken off the gain of its rows once, so the work grows with the rows and not with their square.
    rows_holding = np.split(np.argsort(pairs.ravel()) // pairs.shape[1], np.cumsum(holders))
    gain, chosen = worth[pairs].sum(axis=1), []
    while gain[best := int(gain.argmax())]:
        chosen.append(best)
        for pair in pairs[best]:
            if worth[pair]:
                gain[rows_holding[pair]] -= worth[pair]
                worth[pair] = 0

    covered = np.bincount(pairs[chosen].ravel())
    for index in list(chosen):
        if (covered[pairs[index]] > 1).all():
            covered[pairs[index]] -= 1
            chosen.remove(index)
    return sorted(chosen)
