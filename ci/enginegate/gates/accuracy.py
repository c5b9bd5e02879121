"""Task accuracy: the engine's score on each example, paired with the reference's."""

import math
import re
from collections.abc import Sequence

import numpy as np

from enginegate.contract import Floats
from enginegate.errors import INSTALL_HINT, SetupError
from enginegate.gates.verdict import ACCURACY_ALPHA, Finding
from enginegate.plan.schema import Task


def task_prompt(task: Task, text: str) -> str:
    """Summaries are asked for as in TensorRT-LLM's summarize.py, on whose prompt published floors depend."""
    return f"{text} TL;DR:".replace(" n't", "n't") if task.kind == "summarization" else text


def scores(task: Task, texts: Sequence[str], answers: Sequence[str]) -> Floats:
    """From 0 to 100 for each example."""
    pairs = list(zip(texts, answers, strict=True))
    if task.kind == "exact_match":
        return np.array([100.0 * (_first_clause(text, answer) == _words(answer)) for text, answer in pairs])
    try:
        from rouge_score.rouge_scorer import RougeScorer
    except ImportError:
        raise SetupError(f"summarization needs rouge-score. {INSTALL_HINT}") from None
    scorer = RougeScorer(["rouge1"])
    return np.array([100.0 * scorer.score(answer, text)["rouge1"].fmeasure for text, answer in pairs])


def _words(text: str) -> list[str]:
    return re.findall(r"-?\d+(?:[.,]\d+)*|\w+", text.casefold())


def _first_clause(text: str, answer: str) -> list[str]:
    """A model goes on after its answer, so keep as many clauses as the answer has."""
    clauses = re.compile(r"[.,;!?](?:\s|$)|\n")
    return _words(" ".join(clauses.split(text.strip())[: len(clauses.split(answer.strip().rstrip(".!?")))]))


def judge_accuracy(task: Task, engine: Floats, reference: Floats) -> Finding:
    gate = "ROUGE-1" if task.kind == "summarization" else "exact match"
    change, half_width = float((engine - reference).mean()), _half_width(engine - reference, 0.025)
    figures = {"engine": float(engine.mean()), "reference": float(reference.mean()), "change": change}
    summary = (
        f"{engine.mean():.1f} against the reference's {reference.mean():.1f} on {len(engine)} examples; "
        f"the change is {change:+.1f} ± {half_width:.1f} (95%)"
    )
    if task.floor is not None and engine.mean() < task.floor:
        return Finding(gate, "failed", f"{summary}; the floor is {task.floor:g}", figures)
    if _dropped(task, engine - reference):
        return Finding(gate, "failed", f"{summary}; the drop allowed is {task.tolerance:g}", figures)
    # What would have failed: the fewest examples whose whole score the engine could not have lost.
    order = np.arange(len(engine))
    losses = (np.where(order < lost, -reference, engine - reference) for lost in range(1, len(engine) + 1))
    visible = next((-float(loss.mean()) for loss in losses if _dropped(task, loss)), None)
    if task.floor:
        visible = min(visible or math.inf, float(reference.mean()) - task.floor)
    if visible is None:
        message = f"{summary}, but a score of 0 would pass too. Use more examples, or a task that the model can do."
        return Finding(gate, "inconclusive", message, figures)
    return Finding(
        gate, "passed", f"{summary}; a drop of {visible:.1f} would have failed", figures | {"sensitivity": visible}
    )


def _dropped(task: Task, changes: Floats) -> bool:
    if changes.mean() >= -task.tolerance:
        return False
    if task.kind == "exact_match":
        # McNemar's exact test: with no real change, an example is as likely to be gained as lost.
        gained, changed = int((changes > 0).sum()), int((changes != 0).sum())
        return bool(sum(math.comb(changed, n) for n in range(gained + 1)) / 2**changed < ACCURACY_ALPHA)
    return bool(changes.mean() + _half_width(changes, ACCURACY_ALPHA) < -task.tolerance)


def _half_width(changes: Floats, tail: float) -> float:
    if len(changes) < 2:
        return math.inf
    try:
        from scipy.special import stdtrit
    except ImportError:
        raise SetupError(f"accuracy tasks need scipy. {INSTALL_HINT}") from None
    return float(-stdtrit(len(changes) - 1, tail) * changes.std(ddof=1) / math.sqrt(len(changes)))
