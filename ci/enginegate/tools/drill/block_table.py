"""Sums up defects that were planted in one block: how many were caught, and how often that block was named."""

from collections import Counter
from collections.abc import Sequence

from enginegate.tools.drill.cells import VERDICT_TITLES, heading, place_words, row, verdict_cells, verdict_totals
from enginegate.tools.drill.trial import TrialResult

LEAST_RIGHT = 0.85
"""Of the defects that are caught, at least this share must have their own block as the first suspect."""
WRONG_BELOW = 0.05
"""And less than this share may have another one."""


def names_well(runs: Sequence[TrialResult]) -> bool:
    """Whether some defects were caught, and their suspects meet both targets."""
    counts = _namings(runs)
    caught = counts.total()
    if not caught:
        return False
    return counts["right"] / caught >= LEAST_RIGHT and counts["wrong"] / caught < WRONG_BELOW


def lines(title: str, runs: Sequence[TrialResult]) -> list[str]:
    """A row for each defect, in an order that does not depend on shards, and then the counts of suspects."""
    table = heading(title, "Place", "Model", *VERDICT_TITLES)
    for run in sorted(runs, key=lambda run: run.id):
        model = run.model if run.arithmetic == "shared" else f"{run.model} on {run.arithmetic}"
        table.append(row(str(run.defect), place_words(run.layer, run.block), model, *verdict_cells(run)))
    table.append(row("**Caught**", "", "", *verdict_totals(runs)))
    table.append("")
    counts = _namings(runs)
    if caught := counts.total():
        shares = [f"{counts[naming]} ({counts[naming] / caught:.0%})" for naming in ("right", "wrong", "none")]
        table += heading("Caught", "Right block first", "Wrong one first", "None named")
        table += [row(str(caught), *shares), ""]
    return table


def _namings(runs: Sequence[TrialResult]) -> Counter[str]:
    return Counter(run.naming for run in runs if run.naming)
