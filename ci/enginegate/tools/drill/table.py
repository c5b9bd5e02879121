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
from enginegate.tools.drill.rivals import RIVALS
from enginegate.tools.drill.trial import TrialResult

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
    """Failed on a false alarm or too few catches. Otherwise there is no verdict if a run broke or none ran."""
    planted, healthy = _split(results)
    judged = [run for run in planted if run.outcome != "broke"]
    if _alarms(healthy) or _alarms(planted) < LEAST_CAUGHT * len(judged):
        return ExitCode.FAILED
    nothing_ran = not planted and not healthy
    if nothing_ran or any(result.outcome == "broke" for result in results):
        return ExitCode.NO_VERDICT
    return ExitCode.PASSED


def markdown(results: Sequence[TrialResult]) -> str:
    planted, healthy = _split(results)
    lines = []
    if planted:
        lines += _defect_lines(planted)
    if healthy:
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
    lines = _heading("Defect", "Model", "Settings", "Caught by", *RIVALS)
    for run in planted:
        caught_by = f"{run.gate} ({run.check})" if run.outcome == "alarm" else f"**missed** ({run.outcome})"
        rivals = [_rival_cell(run, name) for name in RIVALS]
        lines.append(_row(str(run.defect), run.model, run.settings, caught_by, *rivals))
    lines.append(_row("**Caught**", "", "", f"**{_alarms(planted)} of {len(planted)}**", *_rival_totals(planted)))
    lines.append("")
    return lines


def _healthy_lines(healthy: Sequence[TrialResult]) -> list[str]:
    decided = [run for run in healthy if run.outcome in ("alarm", "quiet")]
    outcomes = Counter(run.outcome for run in healthy)
    lines = _heading("Healthy runs", "Count", "False alarms", *RIVALS)
    lines.append(_row("all with a verdict", str(len(decided)), str(_alarms(decided)), *_rival_totals(decided)))
    lines.append("")
    lines.append(
        f"The false-alarm rate is below {upper_bound(_alarms(decided), len(decided)):.1%} (95% confidence). "
        f"{outcomes['inconclusive']} more runs were inconclusive and {outcomes['broke']} broke. "
        f"No slice reached more than {max(run.closest for run in healthy):.0%} of its limit.\n"
    )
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


def _split(results: Sequence[TrialResult]) -> tuple[list[TrialResult], list[TrialResult]]:
    """Of the runs that were applicable, those with a planted defect and the healthy ones."""
    ran = [result for result in results if result.outcome != "not applicable"]
    planted = [result for result in ran if result.defect]
    healthy = [result for result in ran if not result.defect]
    return planted, healthy


def _alarms(results: Sequence[TrialResult]) -> int:
    return sum(result.outcome == "alarm" for result in results)


def _rival_cell(run: TrialResult, rival: str) -> str:
    if not run.rivals:
        return ""
    return "caught" if run.rivals[rival] else "missed"


def _rival_totals(results: Sequence[TrialResult]) -> list[str]:
    """For each other kind of check, how often it raised an alarm."""
    asked = [result.rivals for result in results if result.rivals]
    if not asked:
        return [""] * len(RIVALS)
    return [f"{sum(alarms[name] for alarms in asked)} of {len(asked)}" for name in RIVALS]


def _heading(*titles: str) -> list[str]:
    return [_row(*titles), _row(*("---" for _ in titles))]


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
