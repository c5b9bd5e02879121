"""The rows and cells that the drill's Markdown tables share."""

from collections.abc import Sequence

from enginegate.tools.drill.rivals import RIVALS
from enginegate.tools.drill.trial import BLOCK_WORDS, TrialResult

VERDICT_TITLES = ("Caught by", "Without direction", "First suspect", *RIVALS)
"""The headings of `verdict_cells`."""


def heading(*titles: str) -> list[str]:
    return [row(*titles), row(*("---" for _ in titles))]


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def alarms(results: Sequence[TrialResult]) -> int:
    return sum(result.outcome == "alarm" for result in results)


def place_words(layer: int | None, block: str) -> str:
    """Such as "layer 21, MLP". A suspect with no layer is one that all layers share."""
    word = BLOCK_WORDS.get(block, block)
    return word if layer is None else f"layer {layer}, {word}"


def verdict_cells(run: TrialResult) -> list[str]:
    """What caught a defect, whether it is caught without the direction check, its first suspect, then the rivals."""
    caught_by = f"{run.gate} ({run.check})" if run.outcome == "alarm" else f"**missed** ({run.outcome})"
    rivals = [_caught(run.rivals[name]) if run.rivals else "" for name in RIVALS]
    return [caught_by, _caught(run.alarm_without_direction), _suspect_cell(run), *rivals]


def verdict_totals(planted: Sequence[TrialResult]) -> list[str]:
    """The sums of `verdict_cells`."""
    without_direction = sum(run.alarm_without_direction for run in planted)
    count = len(planted)
    return [f"**{alarms(planted)} of {count}**", f"{without_direction} of {count}", "", *rival_totals(planted)]


def rival_totals(results: Sequence[TrialResult]) -> list[str]:
    """For each other kind of check, how often it raised an alarm."""
    asked = [result.rivals for result in results if result.rivals]
    if not asked:
        return [""] * len(RIVALS)
    return [f"{sum(said[name] for said in asked)} of {len(asked)}" for name in RIVALS]


def _caught(alarm: bool) -> str:
    return "caught" if alarm else "missed"


def _suspect_cell(run: TrialResult) -> str:
    if not run.suspects:
        return ""
    words = place_words(run.suspects[0]["layer"], run.suspects[0]["block"])
    return f"{words} (**wrong**)" if run.naming == "wrong" else words
