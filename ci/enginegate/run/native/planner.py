"""Chooses the steps of a native suite for one checkout, tier, -k and shard."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from enginegate.errors import InputError
from enginegate.plan.case import LeftOut
from enginegate.plan.machine import Machine
from enginegate.plan.planner import shard_of
from enginegate.plan.schema import TIERS, Tier
from enginegate.run.native.schema import Feature, NativeFile, NativeStep, read_native, resolve

NO_CHECKOUT = Path("/SOURCE")
"""Stands for the checkout in a plan that was made without one."""


@dataclass(frozen=True, kw_only=True)
class NativeSelection:
    """What the command line asks of a native suite."""

    source: Path | None
    """With none, the plan is for a typical checkout of `line`, and cannot be run."""
    line: str = "1.2"
    tier: Tier = "smoke"
    keyword: str | None = None
    shard: tuple[int, int] | None = None
    build_only: bool = False
    variables: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class NativePlan:
    """The steps of one native suite that a run takes, and the values of their placeholders."""

    suite: str
    source: Path
    values: Mapping[str, str]
    timeout: float
    steps: tuple[NativeStep, ...]
    """In the order in which they run."""
    left_out: tuple[LeftOut, ...]
    narrowed: bool
    """By -k or --shard, which may rightly leave no step."""

    def id(self, step: NativeStep) -> str:
        return f"{self.suite}-{step.name}"

    def unmet(self, machine: Machine) -> dict[str, str]:
        """Why this machine cannot run a step, or one that the step comes after."""
        reasons: dict[str, str] = {}
        for step in self.steps:
            if cause := step.needs.unmet(machine) or first_reason(step.after, reasons):
                reasons[step.name] = cause
        checks = [step.name for step in self.steps if not step.builds]
        if checks and all(name in reasons for name in checks):
            # The builds take hours, and nothing would use them.
            idle = "no test can run here. --build-only builds all the same"
            return {step.name: reasons.get(step.name, idle) for step in self.steps}
        return reasons


def plan_native(folder: Path, selection: NativeSelection) -> NativePlan:
    """Plan the suite in `folder`. A chosen step brings the steps that it comes after."""
    spec = read_native(folder)
    source = _checkout(spec, selection.source) if selection.source else NO_CHECKOUT
    reasons = _impossible(spec, selection)
    due = [step for step in spec.steps if TIERS.index(step.tier) <= TIERS.index(selection.tier)]
    asked = [step for step in due if _matches(selection.keyword, f"[{folder.name}-{step.name}]")]
    steps = _with_earlier(spec, [step for step in asked if step.name not in reasons])
    if selection.build_only:
        steps = [step for step in steps if step.builds]
    if selection.shard:
        # Shards divide the steps that nothing waits for, and each repeats the builds that its share needs.
        awaited = {name for step in steps for name in step.after}
        last_steps = [step for step in steps if step.name not in awaited]
        steps = _with_earlier(spec, shard_of(last_steps, *selection.shard))
    left_out = [LeftOut(f"{folder.name}-{step.name}", reasons[step.name]) for step in asked if step.name in reasons]
    return NativePlan(
        suite=folder.name,
        source=source,
        values=resolve(spec.variables, selection.variables, source),
        timeout=spec.timeout,
        steps=tuple(steps),
        left_out=tuple(left_out),
        narrowed=bool(selection.keyword or selection.shard),
    )


def first_reason(names: Iterable[str], reasons: Mapping[str, str]) -> str | None:
    """The reason of the first of these steps or features that has one."""
    for name in names:
        if reason := reasons.get(name):
            return reason
    return None


def _checkout(spec: NativeFile, source: Path) -> Path:
    if not source.is_dir():
        raise InputError(f"--source {source}: no such folder. Name the root of a source checkout.")
    for path in spec.checkout:
        if not (source / path).exists():
            raise InputError(f"--source {source} has no {path}. Name the root of a source checkout.")
    return source.resolve()


def _impossible(spec: NativeFile, selection: NativeSelection) -> dict[str, str]:
    """Why this checkout cannot have a step, or one that the step comes after."""
    lacking = {name: feature.otherwise for name, feature in spec.features.items() if not _has(feature, selection)}
    reasons: dict[str, str] = {}
    for step in spec.steps:
        if cause := first_reason(step.only_with, lacking) or first_reason(step.after, reasons):
            reasons[step.name] = cause
    return reasons


def _has(feature: Feature, selection: NativeSelection) -> bool:
    if selection.source:
        return any(selection.source.glob(feature.path))
    return selection.line in feature.lines


def _matches(keyword: str | None, text: str) -> bool:
    """Whether the text satisfies a `-k` expression, as pytest reads it."""
    if not keyword:
        return True

    def holds(word: str, /, **_: object) -> bool:
        return word.lower() in text.lower()

    from _pytest.mark.expression import Expression  # slow to import, and `plan` has no other use for pytest

    try:
        return bool(Expression.compile(keyword).evaluate(holds))
    except Exception as error:  # pytest 8 and 9 raise different classes
        raise InputError(f"Wrong expression passed to '-k': {keyword}: {error}") from None


def _with_earlier(spec: NativeFile, steps: Iterable[NativeStep]) -> Sequence[NativeStep]:
    """The steps and all that they come after, in the file's order."""
    wanted = {step.name for step in steps}
    for step in reversed(spec.steps):
        if step.name in wanted:
            wanted.update(step.after)
    return [step for step in spec.steps if step.name in wanted]
