"""Sums up the ladder: for each rule and place, the smallest change of gain from which on all are detected."""

from collections.abc import Sequence

from enginegate.tools.drill.cells import heading, place_words, row
from enginegate.tools.drill.gains import RUNGS
from enginegate.tools.drill.rivals import RIVALS
from enginegate.tools.drill.trial import TrialResult

_WITH = "ours with direction"
_WITHOUT = "ours without direction"
_RULES = (_WITH, _WITHOUT, *RIVALS)


def lines(runs: Sequence[TrialResult]) -> list[str]:
    """A row for each place, and one for the unchanged engine. A run that broke says nothing of any rule."""
    judged = [run for run in runs if run.outcome != "broke"]
    unchanged = [run for run in judged if not run.defect]
    ladders: dict[tuple[str, int, str], list[TrialResult]] = {}
    for run in judged:
        if run.layer is not None:
            ladders.setdefault((run.model, run.layer, run.block), []).append(run)

    table = heading("Smallest change detected", "Model", "Changes tried", *_RULES)
    for (model, layer, block), rungs in sorted(ladders.items()):
        tried = f"{len({run.change for run in rungs})} of {len(RUNGS)}"
        cells = [_smallest_cell(rule, rungs, unchanged) for rule in _RULES]
        table.append(row(place_words(layer, block), model, tried, *cells))
    table.append(row("The unchanged engine", "", "", *(_unchanged_cell(rule, unchanged) for rule in _RULES)))
    table.append("")
    if any(_raises_alarm(rule, unchanged) for rule in _RULES):
        table += ["† This rule raises an alarm on the unchanged engine too, so its figure shows no detection.", ""]
    return table


def _alarms(run: TrialResult) -> dict[str, bool]:
    """Whether each rule that was asked raised an alarm."""
    return {_WITH: run.outcome == "alarm", _WITHOUT: run.alarm_without_direction, **run.rivals}


def _raises_alarm(rule: str, runs: Sequence[TrialResult]) -> bool:
    return any(_alarms(run).get(rule) for run in runs)


def _smallest_cell(rule: str, rungs: Sequence[TrialResult], unchanged: Sequence[TrialResult]) -> str:
    asked = [run for run in rungs if rule in _alarms(run)]
    if not asked:
        return ""
    largest_missed = max((run.change for run in asked if not _alarms(run)[rule]), default=0.0)
    detected = [run.change for run in asked if run.change > largest_missed]
    cell = f"{min(detected):.0%}" if detected else "none"
    return f"{cell} †" if _raises_alarm(rule, unchanged) else cell


def _unchanged_cell(rule: str, unchanged: Sequence[TrialResult]) -> str:
    if not any(rule in _alarms(run) for run in unchanged):
        return "not run"
    return "**alarm**" if _raises_alarm(rule, unchanged) else "no alarm"
