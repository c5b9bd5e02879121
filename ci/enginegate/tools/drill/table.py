"""Sums up a drill, as Markdown and as drill.json."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from enginegate.artifacts.model_files import read_json
from enginegate.errors import ExitCode, InputError
from enginegate.tools.drill.rivals import RIVALS
from enginegate.tools.drill.trial import TrialResult

SCHEMA = 1
LEAST_CAUGHT = 0.95


def save(results: Sequence[TrialResult], out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    (out / "drill.json").write_text(json.dumps({"schema": SCHEMA, "runs": list(map(asdict, results))}, indent=1))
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
    planted, healthy = _split(results)
    if _alarms(healthy) or _alarms(planted) < LEAST_CAUGHT * sum(r.outcome != "broke" for r in planted):
        return ExitCode.FAILED
    unknown = not planted + healthy or any(result.outcome == "broke" for result in results)
    return ExitCode.NO_VERDICT if unknown else ExitCode.PASSED


def markdown(results: Sequence[TrialResult]) -> str:
    planted, healthy = _split(results)
    lines = []
    if planted:
        lines += [_row("Defect", "Model", "Settings", "Caught by", *RIVALS), _row(*["---"] * (4 + len(RIVALS)))]
        for run in planted:
            ours = f"{run.gate} ({run.check})" if run.outcome == "alarm" else f"**missed** ({run.outcome})"
            theirs = [("caught" if run.rivals[name] else "missed") if run.rivals else "" for name in RIVALS]
            lines.append(_row(str(run.defect), run.model, run.settings, ours, *theirs))
        lines += [_row("**Caught**", "", "", f"**{_alarms(planted)} of {len(planted)}**", *_rivals(planted)), ""]
    if healthy:
        decided = [run for run in healthy if run.outcome in ("alarm", "quiet")]
        lines += [_row("Healthy runs", "Count", "False alarms", *RIVALS), _row(*["---"] * (3 + len(RIVALS)))]
        lines += [_row("all with a verdict", str(len(decided)), str(_alarms(decided)), *_rivals(decided)), ""]
        others = Counter(run.outcome for run in healthy)
        lines.append(
            f"The false-alarm rate is below {upper_bound(_alarms(decided), len(decided)):.1%} (95% confidence). "
            f"{others['inconclusive']} more runs were inconclusive and {others['broke']} broke. "
            f"No slice reached more than {max(run.closest for run in healthy):.0%} of its limit.\n"
        )
        mixes = {
            "Models": Counter(run.model.split()[0] for run in decided),
            "Precisions": Counter(run.settings.split("-")[0] for run in decided),
            "Devices": Counter(run.device for run in decided),
            "Arithmetic": Counter(run.arithmetic for run in decided),
            "Features": Counter(
                part.rstrip("0123456789") if part.startswith(("beams", "max_", "prefill", "lora")) else part
                for run in decided
                for part in run.settings.split("-")[1:]
            ),
        }
        lines += [
            f"- {name}: {', '.join(f'{key} {n}' for key, n in mix.most_common())}" for name, mix in mixes.items() if mix
        ]
    return "\n".join(lines).strip() + "\n"


def upper_bound(alarms: int, runs: int) -> float:
    """Clopper and Pearson's one-sided 95% bound, by bisection."""
    low, high = 0.0, 1.0
    for _ in range(40):
        rate = (low + high) / 2
        at_most = sum(math.comb(runs, n) * rate**n * (1 - rate) ** (runs - n) for n in range(alarms + 1))
        low, high = (rate, high) if at_most > 0.05 else (low, rate)
    return high


def _split(results: Sequence[TrialResult]) -> tuple[list[TrialResult], list[TrialResult]]:
    ran = [result for result in results if result.outcome != "not applicable"]
    return [result for result in ran if result.defect], [result for result in ran if not result.defect]


def _alarms(results: Sequence[TrialResult]) -> int:
    return sum(result.outcome == "alarm" for result in results)


def _rivals(results: Sequence[TrialResult]) -> list[str]:
    asked = [result.rivals for result in results if result.rivals]
    return [f"{sum(rivals[name] for rivals in asked)} of {len(asked)}" if asked else "" for name in RIVALS]


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
