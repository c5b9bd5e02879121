"""Searches for the smallest change from a passing case that still fails. It only asks; a `Trial` does the running."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from enginegate.plan.settings import Settings

Trial = Callable[[Settings, int | None], bool | None]
"""Runs the check with these settings and this longest prompt: does it fail as before? None if it gives no verdict."""

_SHORTEST_PROMPT = 2


@dataclass(frozen=True)
class Minimal:
    settings: Settings
    axes: tuple[str, ...]
    """Those that must differ from the baseline."""
    untried: tuple[str, ...]
    """Those of `axes` without which the case is impossible, or the check gives no verdict."""
    max_prompt: int | None
    """The check fails with prompts this long, and does not with prompts one token shorter."""


def differing(settings: Settings, other: Settings) -> list[str]:
    return [axis for axis in Settings.model_fields if getattr(settings, axis) != getattr(other, axis)]


def nearest(settings: Settings, passing: Sequence[Settings], plain: Settings) -> Settings:
    return min(passing, key=lambda other: len(differing(settings, other)), default=plain)


def minimize(failing: Settings, baseline: Settings, longest_prompt: int, trial: Trial) -> Minimal:
    answers: dict[Settings, bool | None] = {}

    def without(axis: str) -> Settings:
        return failing.replace(**{axis: getattr(baseline, axis)})

    def fails(settings: Settings) -> bool | None:
        if settings not in answers:
            answers[settings] = trial(settings, None)
        return answers[settings]

    # One axis may be needed only while another is set, as `tp` is by `ep`, so each success starts the round again.
    while spare := next((axis for axis in differing(failing, baseline) if fails(without(axis))), None):
        failing = without(spare)
    axes = tuple(differing(failing, baseline))
    untried = tuple(axis for axis in axes if fails(without(axis)) is None)
    return Minimal(failing, axes, untried, _shortest(longest_prompt, lambda limit: bool(trial(failing, limit))))


def _shortest(longest: int, fails: Callable[[int], bool]) -> int | None:
    if longest <= _SHORTEST_PROMPT or fails(_SHORTEST_PROMPT):
        return None
    passes = _SHORTEST_PROMPT
    while longest - passes > 1:
        middle = (passes + longest) // 2
        passes, longest = (passes, middle) if fails(middle) else (middle, longest)
    return longest
