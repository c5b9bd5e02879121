"""Sums up a drill, as Markdown and as drill.json."""

import json
import math
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from enginegate.artifacts.model_files import read_json
from enginegate.errors import ExitCode, InputError
from enginegate.tools.drill import block_table, cells, ladder_table
from enginegate.tools.drill.cells import heading, row
from enginegate.tools.drill.rivals import RIVALS
from enginegate.tools.drill.trial import Series, TrialResult

SCHEMA = 1
LEAST_CAUGHT = 0.95
"""A drill fails if the gates catch less than this share of its defects."""
_BOUND_TAIL = 0.05
"""The false-alarm rate is bounded with 95% confidence."""
_BISECTIONS = 40
_COUNTED_WITHOUT_NUMBER = ("beams", "max_", "prefill", "lora")
"""The parts of a settings label that count as one feature, whatever number follows."""


def save(results: Sequence[TrialResult], out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    stored = {"schema": SCHEMA, "runs": [asdict(result) for result in results]}
    (out / "drill.json").write_text(json.dumps(stored, indent=1))
    (out / "drill.md").write_text(markdown(results), encoding="utf-8")


def load(path: Path) -> list[TrialResult]:
    stored = read_json(path)
    try:
        if stored["schema"] == SCHEMA:
            return [TrialResult(**run) for run in stored["runs"]]
    except (KeyError, TypeError):
        pass
    raise InputError(f"{path} is not a drill.json of schema {SCHEMA}.")


def exit_code(results: Sequence[TrialResult]) -> ExitCode:
    """Failed on a false alarm or a missed target. Otherwise there is no verdict if a run broke or none ran."""
    ran = _applicable(results)
    judged = [run for run in ran if run.outcome != "broke"]
    if cells.alarms([run for run in judged if not run.defect]) or not _meets_targets(judged):
        return ExitCode.FAILED
    if not ran or len(judged) < len(ran):
        return ExitCode.NO_VERDICT
    return ExitCode.PASSED


def _meets_targets(judged: Sequence[TrialResult]) -> bool:
    """The ladder and `--layers` draw some defects too small to catch, so they have no target for catches."""
    for planted in (_planted(judged, ""), _planted(judged, "gains")):
        if cells.alarms(planted) < LEAST_CAUGHT * len(planted):
            return False
    layers = _planted(judged, "layers")
    return not layers or block_table.names_well(layers)


def markdown(results: Sequence[TrialResult]) -> str:
    ran = _applicable(results)
    lines = []
    if planted := _planted(ran, ""):
        lines += _defect_lines(planted)
    if gains := _planted(ran, "gains"):
        lines += block_table.lines("Gain of one block", gains)
    if layers := _planted(ran, "layers"):
        lines += block_table.lines("Defect of one layer", layers)
    if ladder := [run for run in ran if run.series == "ladder"]:
        lines += ladder_table.lines(ladder)
    if healthy := [run for run in ran if not run.defect and not run.series]:
        lines += _healthy_lines(healthy)
    return "\n".join(lines).strip() + "\n"


def upper_bound(alarms: int, runs: int) -> float:
    """Clopper and Pearson's one-sided 95% bound on the rate of alarms, by bisection."""
    low = 0.0
    high = 1.0
    for _ in range(_BISECTIONS):
        rate = (low + high) / 2
        chance_of_so_few = sum(math.comb(runs, n) * rate**n * (1 - rate) ** (runs - n) for n in range(alarms + 1))
        if chance_of_so_few > _BOUND_TAIL:
            low = rate
        else:
            high = rate
    return high


def _defect_lines(planted: Sequence[TrialResult]) -> list[str]:
    lines = heading("Defect", "Model", "Settings", *cells.VERDICT_TITLES)
    for run in planted:
        lines.append(row(str(run.defect), run.model, run.settings, *cells.verdict_cells(run)))
    lines.append(row("**Caught**", "", "", *cells.verdict_totals(planted)))
    lines.append("")
    return lines


def _healthy_lines(healthy: Sequence[TrialResult]) -> list[str]:
    decided = [run for run in healthy if run.outcome in ("alarm", "quiet")]
    outcomes = Counter(run.outcome for run in healthy)
    alarms = cells.alarms(decided)
    lines = heading("Healthy runs", "Count", "False alarms", *RIVALS)
    lines.append(row("all with a verdict", str(len(decided)), str(alarms), *cells.rival_totals(decided)))
    lines.append("")
    sentences = [
        f"The false-alarm rate is below {upper_bound(alarms, len(decided)):.1%} (95% confidence).",
        f"{outcomes['inconclusive']} more runs were inconclusive and {outcomes['broke']} broke.",
        f"No slice reached more than {max(run.closest for run in healthy):.0%} of its limit.",
    ]
    if shares := [run.closest_direction for run in healthy if run.closest_direction is not None]:
        sentences.append(
            f"The direction gate judged {len(shares)} runs, and reached at most {max(shares):.0%} of a limit."
        )
    lines += [" ".join(sentences), ""]
    mixes = {
        "Models": Counter(run.model.split()[0] for run in decided),
        "Precisions": Counter(run.settings.split("-")[0] for run in decided),
        "Devices": Counter(run.device for run in decided),
        "Arithmetic": Counter(run.arithmetic for run in decided),
        "Features": Counter(feature for run in decided for feature in _features(run)),
    }
    for title, mix in mixes.items():
        if mix:
            counts = ", ".join(f"{name} {count}" for name, count in mix.most_common())
            lines.append(f"- {title}: {counts}")
    return lines


def _features(run: TrialResult) -> Iterator[str]:
    """The parts of the run's settings label that follow its precision."""
    for part in run.settings.split("-")[1:]:
        yield part.rstrip(string.digits) if part.startswith(_COUNTED_WITHOUT_NUMBER) else part


def _applicable(results: Sequence[TrialResult]) -> list[TrialResult]:
    return [result for result in results if result.outcome != "not applicable"]


def _planted(results: Sequence[TrialResult], series: Series) -> list[TrialResult]:
    return [result for result in results if result.defect and result.series == series]
