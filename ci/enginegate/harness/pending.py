"""What a recording run leaves open: its questions to the reference, and the verdicts that wait for the answers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn

from enginegate.contract import Request
from enginegate.errors import Inconclusive
from enginegate.gates.probing import Run
from enginegate.gates.verdict import Finding, GateOutcome, Verdict
from enginegate.plan.schema import Task


class NotDeferrable(Inconclusive):
    """A test needs the reference's answer while it runs, which a recording run cannot give."""

    @classmethod
    def because(cls, what: str) -> "NotDeferrable":
        return cls(f"this test cannot be recorded, because it {what}. Run it without --record.")


@dataclass(frozen=True, kw_only=True)
class RunQuestion:
    """`reference.judge(run)`, `reference.judge_quality(run)`, or `reference.judge_direction` of a pooled run."""

    kind: Literal["execution", "quality", "direction"]
    run: Run
    export: Path | None
    """The quantized checkpoint behind the run's engine."""
    layer_weights: int | None
    """How many values that engine's layers hold, if its ranks are to be measured against that."""


@dataclass(frozen=True, kw_only=True)
class ScalesQuestion:
    """`reference.judge_scales()`"""

    kind: Literal["scales"] = "scales"
    export: Path
    source: Path
    """The model that it was made from."""


@dataclass(frozen=True, kw_only=True)
class TaskQuestion:
    """One task of `reference.judge_accuracy`, with its examples, so that its data need not be read again."""

    kind: Literal["task"] = "task"
    task: Task
    answers: list[str]
    requests: list[Request]
    texts: list[str]
    """What the engine wrote."""


OpenQuestion = RunQuestion | ScalesQuestion | TaskQuestion


class Pending(Finding):
    """Keeps the place of the findings that answering a question will give. It has no gate, outcome or summary."""

    question: OpenQuestion

    def __init__(self, question: OpenQuestion) -> None:
        object.__setattr__(self, "question", question)

    def __getattr__(self, name: str) -> NoReturn:
        if name in ("gate", "outcome", "summary", "figures"):
            raise NotDeferrable.because("reads the reference's findings")
        raise AttributeError(name)

    def __repr__(self) -> str:
        return "Pending()"

    def __str__(self) -> str:
        return "not judged yet"


class PendingVerdict(Verdict):
    """A verdict with pending findings. A test may require it, but cannot know its outcome."""

    @property
    def settled(self) -> list[Finding]:
        return [finding for finding in self.findings if not isinstance(finding, Pending)]

    @property
    def outcome(self) -> GateOutcome:
        if Verdict(self.settled).outcome == "failed":
            return "failed"
        raise NotDeferrable.because("reads a verdict's outcome")

    def require(self) -> None:
        self.required = True
        if self.settled:
            Verdict(self.settled).require()
