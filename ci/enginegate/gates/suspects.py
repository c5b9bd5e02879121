"""Chooses the faults that are worth trying on the reference, and says how much of an error each then explains.

The slopes only give leads, since neighbouring blocks look alike and a large fault is far from linear. A suspect is a
lead that has been applied to the reference, and has removed most of the error that rounding does not explain.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from enginegate.contract import Floats
from enginegate.directions import NO_WINDOW, PHASES, Change, Kind, Knob, Part, Phase, Slopes
from enginegate.gates.fault_names import describe
from enginegate.gates.traces import FLOOR

CONFIRMED = 0.5
"""A suspect explains at least this share of the error."""
_PARTLY = 0.3
_FAR_AHEAD = 3.0
"""Or it explains the first share, and no other block comes within this factor of it. Its fault is then another one."""
_LEAST_SCORE = 3.0
"""A direction with fewer standard errors is no lead."""
_ONE_PHASE = 1.15
"""A lead is confined to one phase only if that raises its score by this factor."""
_ROUNDING = 1.15
"""Up to this multiple of the control's error is taken for rounding, which no suspect need explain."""
_ALL_OR_NOTHING: tuple[Kind, ...] = ("output swap", "query swap", "expert swap", "window", "activation")
_SWAPS: dict[Kind, tuple[Kind, ...]] = {"head": ("output swap", "query swap"), "expert": ("expert swap",)}
"""Two parts that have changed places both look lost."""
_MAY_BE_LOST: tuple[Kind, ...] = ("head", "neurons", "expert")
_MOST_TOGETHER = 4
"""Heads or experts."""
_FACTORS = np.concatenate([[0], np.geomspace(0.1, 6, 60)])
_LEAST_FACTOR = 1e-3
_REWEIGHTINGS = 8
_SHOWN = 3
_SIMPLER = 0.8
"""A change of a whole block is preferred to one of its parts if it does this well, since parts can imitate it."""
FLATTER = Change(Knob("temperature", None, "logits"), -0.5)
"""Flatter logits are nearer to any engine that is far off. So this is always tried, and a suspect must beat it."""
_TEMPERATURE_CONFIRMED = 0.95


@dataclass(frozen=True)
class Lead:
    change: Change
    score: float
    """In standard errors, as if positions were independent."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Tried:
    """A change that has been applied to the reference. Arrays are [position, column]."""

    change: Change
    error: Floats
    """The engine's before the change, without what the control's error has of this direction."""
    moved: Floats
    """How the change moved the reference."""
    factor: float
    """The multiple of `moved` that fits the error best."""
    floor: Floats
    """For each position, a square below which a smaller error counts for little more."""

    @functools.cached_property
    def gain(self) -> float:
        """By how much the best fit lowers the mean logarithm of the squared error."""
        return _level(self.error, self.floor) - _level(self.left, self.floor)

    @property
    def left(self) -> Floats:
        return self.error - self.factor * self.moved

    @property
    def fitted(self) -> Change:
        if self.change.knob.kind in _ALL_OR_NOTHING:
            return self.change
        return _within_bounds(replace(self.change, amount=self.change.amount * self.factor))


def leads_of(slopes: Slopes) -> list[Lead]:
    """The faults that the slopes point at, likeliest first."""
    pull = (slopes.engine - slopes.control).sum(axis=0)
    variance = (slopes.engine_scatter + slopes.control_scatter).sum(axis=0)
    information = slopes.information.sum(axis=0)
    columns: dict[Knob, list[int]] = {}
    for column, direction in enumerate(slopes.directions):
        columns.setdefault(direction.knob, []).append(column)

    def lead(knob: Knob, chosen: Sequence[int], phase: Phase) -> Lead:
        row = PHASES.index(phase)
        parts = tuple(slopes.directions[column].part for column in chosen)
        total = pull[row, chosen].sum()
        if not total:
            return Lead(Change(knob, 0, parts, phase), 0)
        # The best of many sets of parts scores well by chance alone.
        luck = 2 * math.log(_rivals(knob.kind, len(columns[knob]), len(chosen)))
        score = math.sqrt(max(0, total**2 / variance[row, chosen].sum() - luck))
        if knob.kind in _ALL_OR_NOTHING:
            return Lead(Change(knob, 1, parts, phase), score if total > 0 else 0)
        amount = total / information[row, chosen].sum()
        return Lead(_within_bounds(Change(knob, amount, parts, phase)), score)

    leads = []
    scores = np.divide(pull[0], np.sqrt(variance[0]), out=np.zeros_like(pull[0]), where=variance[0] > 0)
    for knob, own in columns.items():
        for chosen in _sets_of_parts(knob.kind, own, scores, [slopes.directions[column].part for column in own]):
            both, *apart = (lead(knob, chosen, phase) for phase in PHASES)
            best = max(apart, key=lambda one: one.score)
            leads.append(best if best.score > _ONE_PHASE * both.score else both)
    return sorted(leads, key=lambda one: -one.score)


def _sets_of_parts(kind: Kind, columns: list[int], scores: Floats, parts: list[Part]) -> Iterator[list[int]]:
    """The sets of a knob's parts that one fault may have hit."""
    if kind in _ALL_OR_NOTHING:
        yield from ([column] for column in sorted(columns, key=lambda column: -scores[column])[:2])
    elif kind == "neurons":
        in_order = [column for _, column in sorted(zip(parts, columns, strict=True))]
        runs = [in_order[start:end] for end in range(len(in_order) + 1) for start in range(end)]
        yield max(runs, key=lambda run: abs(scores[run].sum()) / math.sqrt(len(run)))
    else:
        sign = math.copysign(1, max(scores[columns], key=abs))
        in_order = sorted(columns, key=lambda column: -sign * scores[column])
        yield from (in_order[:count] for count in range(1, min(len(in_order), _MOST_TOGETHER) + 1))


def _rivals(kind: Kind, parts: int, chosen: int) -> int:
    """From how many sets a set of this size was picked."""
    return math.comb(parts + 1, 2) if kind == "neurons" else math.comb(parts, chosen)


def new_leads(leads: Sequence[Lead], tried: Sequence[Tried], count: int) -> list[Change]:
    """The best lead of each of so many knobs that have not been tried."""
    met = {FLATTER.knob, *(one.change.knob for one in tried)}
    best: dict[Knob, Change] = {}
    for lead in leads:
        if lead.score >= _LEAST_SCORE and lead.change.knob not in met:
            best.setdefault(lead.change.knob, lead.change)
    return list(best.values())[:count]


def refinements(leads: Sequence[Lead], tried: Sequence[Tried], count: int) -> list[Change]:
    """The best changes so far at their fitted sizes, and other faults of the block that has done best."""
    ranked = sorted((one for one in tried if one.change != FLATTER), key=lambda one: -one.gain)
    if not ranked:
        return []
    best = ranked[0].fitted
    changes = [one.fitted for one in ranked[:_SHOWN] if not 0.9 < one.factor < 1.1 and one.gain > ranked[0].gain / 3]
    changes += _variations(best)
    met = {(one.change.knob, one.change.parts) for one in tried}
    for lead in leads:
        knob = lead.change.knob
        if (knob.layer, knob.block) == (best.knob.layer, best.knob.block) and (knob, lead.change.parts) not in met:
            changes.append(lead.change)
    done = {one.change for one in tried}
    return [change for change in dict.fromkeys(changes) if change not in done and change.amount][:count]


def _variations(change: Change) -> Iterator[Change]:
    """What a linear estimate is likely to have missed."""
    if change.phase != "both":
        yield replace(change, phase="both")
    if change.knob.kind in _MAY_BE_LOST and change.amount < -CONFIRMED:
        yield replace(change, amount=-1)
    knob = change.knob
    if knob.kind in _SWAPS and len(change.parts) >= 2:
        pair = sorted(part for part in change.parts[:2] if isinstance(part, int))
        for kind in _SWAPS[knob.kind]:
            yield Change(replace(knob, kind=kind), 1, ((pair[0], pair[1]),), change.phase)
    if isinstance(change.parts[0], tuple) and knob.block == "attention":
        yield Change(replace(knob, kind="head"), -1, change.parts[0], change.phase)
    window = change.parts[0]
    if change.knob.kind == "window" and isinstance(window, int) and window != NO_WINDOW:
        for factor in (0.75, 1.25, 1.5):
            yield replace(change, parts=(max(1, round(window * factor)),))


def _within_bounds(change: Change) -> Change:
    if change.knob.kind == "rotary base":
        return replace(change, amount=float(np.clip(change.amount, -10, 10)))
    least = _LEAST_FACTOR - 1 if change.knob.kind == "epsilon" else -1
    return replace(change, amount=float(max(change.amount, least)))


def fit(change: Change, before: Floats, after: Floats) -> Tried:
    """`before` and `after` are the errors as [position, the engine's or the control's, column]."""
    moved = np.nan_to_num(before - after, posinf=0, neginf=0)
    floor = np.square(before[:, 1]).mean(axis=1) + FLOOR**2
    error = before[:, 0] - _controls_factor(before, moved[:, 1]) * moved[:, 0]
    factors = _FACTORS[_FACTORS <= 1.1] if change.knob.kind in _ALL_OR_NOTHING else _FACTORS
    factor = _best_factor(error, moved[:, 0], floor, factors)
    return Tried(change=change, error=error, moved=moved[:, 0], factor=factor, floor=floor)


def _controls_factor(before: Floats, moved: Floats) -> float:
    """The multiple of a change that fits the control's error best, which is what rounding alone would give.

    It lowers the same level as the engine's fit does. Otherwise what is left of a large bias would pass for a fault.
    """
    control = before[:, 1]
    floor = np.square(before[:, 0]).mean(axis=1) + FLOOR**2
    factor = 0.0
    for _ in range(_REWEIGHTINGS):
        weights = 1 / (np.square(control - factor * moved).mean(axis=1) + floor)
        size = weights @ np.square(moved).sum(axis=1)
        factor = float(weights @ (control * moved).sum(axis=1) / size) if size else 0.0
    return factor


def _best_factor(error: Floats, moved: Floats, floor: Floats, factors: Floats) -> float:
    """A search, since the level of the error has no formula for its least. It is then repeated around the best."""
    for _ in range(2):
        levels = [_level(error - factor * moved, floor) for factor in factors]
        best = float(factors[np.argmin(levels)])
        factors = best * np.linspace(0.93, 1.07, 29)
    return best


def _level(errors: Floats, floor: Floats) -> float:
    return float(np.log(np.square(errors).mean(axis=1) + floor).mean())


def explained(one: Tried, others: Sequence[Tried], before: Floats) -> float:
    """The share that a change removes, of the squared error that rounding does not explain.

    What it leaves shows in two ways: the error is still larger than the control's, or another change lowers it further.
    """
    level = _level(one.left, one.floor)
    trivial = max((other.gain for other in others if other.change == FLATTER and other is not one), default=0)
    removed = math.expm1(one.gain - trivial)
    too_large = max(0.0, -math.expm1(_level(_ROUNDING * before[:, 1], one.floor) - level))
    further = 0.0
    for other in others:
        if other is not one:
            left = other.error - one.factor * one.moved
            factor = _best_factor(left, other.moved, one.floor, _FACTORS)
            further = max(
                further, -math.expm1(_level(left - factor * other.moved, one.floor) - _level(left, one.floor))
            )
    return removed / (removed + max(too_large, further)) if removed > 0 else 0.0


@dataclass(frozen=True)
class Suspect:
    """A change that explains the error."""

    change: Change
    explains: float

    @property
    def is_confirmed(self) -> bool:
        return self.explains >= (_TEMPERATURE_CONFIRMED if self.change.knob == FLATTER.knob else CONFIRMED)

    @property
    def sentence(self) -> str:
        change = self.change
        fault = describe(change.knob, change.amount, change.parts, change.phase)
        if self.explains < CONFIRMED:
            return f"{fault}, which explains part of the error, and far more than any other block does"
        return f"{fault}, which explains most of the error"

    def as_fact(self) -> dict[str, Any]:
        knob = self.change.knob
        return {
            "layer": knob.layer,
            "block": knob.block,
            "sentence": self.sentence,
            "explains": round(self.explains, 2),
        }


@dataclass(frozen=True)
class Searched:
    """What one search found, and the evidence by layer that it started from."""

    suspects: list[Suspect]
    plot: dict[str, Any] | None


def suspects_among(tried: Sequence[Tried], before: Floats) -> list[Suspect]:
    """The best change of each block, if it explains most of the error. Best first."""
    by_block: dict[object, list[Tried]] = {}
    for one in sorted(tried, key=lambda one: -one.gain):
        knob = one.change.knob
        by_block.setdefault((knob.layer, knob.block, knob.kind if knob.layer is None else None), []).append(one)
    best = [_simplest(own) for own in list(by_block.values())[:_SHOWN]]
    found = [Suspect(one.fitted, explained(one, tried, before)) for one in best]
    if found and found[0].is_confirmed:
        return [suspect for suspect in found if suspect.is_confirmed]
    if len(found) > 1 and found[0].explains >= _PARTLY and found[0].change.knob.layer is not None:
        return found[:1] if best[0].gain >= _FAR_AHEAD * best[1].gain else []
    return []


def _simplest(ranked: Sequence[Tried]) -> Tried:
    good_enough = [one for one in ranked if one.gain >= _SIMPLER * ranked[0].gain]
    return next((one for one in good_enough if one.change.parts == (None,)), ranked[0])
