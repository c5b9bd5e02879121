"""What a gate concluded."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import NormalDist
from typing import Literal

from enginegate.contract import Gap
from enginegate.errors import CheckFailed, Inconclusive

GateOutcome = Literal["passed", "failed", "inconclusive"]

CASE_FALSE_ALARMS = 1e-4
ACCURACY_ALPHA = 1e-5
"""The level of a task's test, which has few examples and so gets more of the allowance. Two tasks fit."""
TESTS_PER_CASE = 800
ALPHA = (CASE_FALSE_ALARMS - 2 * ACCURACY_ALPHA) / TESTS_PER_CASE
"""The level of every other statistical test. It is fixed, so no verdict depends on what else ran."""
Z = NormalDist().inv_cdf(1 - ALPHA)


@dataclass(frozen=True)
class Finding:
    gate: str
    outcome: GateOutcome
    summary: str
    figures: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, gate: str, problems: Sequence[str], otherwise: str) -> "Finding":
        """Failed, with the first few problems, if there are any."""
        if not problems:
            return cls(gate, "passed", otherwise)
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        return cls(gate, "failed", "; ".join(problems[:3]) + more)

    def __str__(self) -> str:
        return f"{self.gate}: {self.summary}"


class Verdict:
    def __init__(self, findings: Iterable[Finding]) -> None:
        self.findings = tuple(findings)
        self.required = False
        """The plugin requires any verdict that a test asked for and then did not."""

    @property
    def outcome(self) -> GateOutcome:
        outcomes = {finding.outcome for finding in self.findings}
        if "failed" in outcomes:
            return "failed"
        return "passed" if outcomes == {"passed"} else "inconclusive"

    def require(self) -> None:
        """Fail the test, or make it an error when the gate could not see."""
        self.required = True
        if (outcome := self.outcome) != "passed":
            message = "\n".join(str(finding) for finding in self.findings if finding.outcome == outcome)
            raise (CheckFailed(message) if outcome == "failed" else Inconclusive(message or "nothing was measured"))


_SIGNS: dict[Gap, tuple[str, ...]] = {
    "penalties": ("a repetition penalty",),
    "seeds": (" seed",),
    "repeated prompts": ("before what its tokens spell",),
    "LongRoPE": ("over their limits",),
    "sampled drafts": ("is not the engine's likeliest", "is not the best under", "is outside the top-"),
}
"""The words by which a gate's problem shows that it may be that gap."""


def with_known_gaps(finding: Finding, gaps: Mapping[Gap, str]) -> Finding:
    """A known gap is still a wrong answer, but its reader should not have to find the cause again."""
    notes = [note for gap, note in gaps.items() if any(sign in finding.summary for sign in _SIGNS[gap])]
    if finding.outcome != "failed" or not notes:
        return finding
    return replace(finding, summary="\n".join([finding.summary, *notes]))
