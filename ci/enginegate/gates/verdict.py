"""What a gate concluded."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Literal

from enginegate.errors import CheckFailed, Inconclusive

Outcome = Literal["passed", "failed", "inconclusive"]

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
    outcome: Outcome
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
    def outcome(self) -> Outcome:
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
