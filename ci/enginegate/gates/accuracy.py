"""Task accuracy: the engine's score on each example, paired with the reference's."""

import math
import re
from collections.abc import Sequence

import numpy as np

from enginegate.contract import Floats
from enginegate.errors import INSTALL_HINT, SetupError
from enginegate.gates.student_t import t_quantile
from enginegate.gates.verdict import ACCURACY_ALPHA, Finding
from enginegate.plan.schema import Task

_REPORTED_TAIL = 0.025
"""Each tail of the 95% interval that a finding states. The verdict uses `ACCURACY_ALPHA`."""
_WORD = re.compile(r"-?\d+(?:[.,]\d+)*|\w+")
"""A number with its sign and separators, or else a run of letters and digits."""
_CLAUSE_END = re.compile(r"[.,;!?](?:\s|$)|\n")


def task_prompt(task: Task, text: str) -> str:
    """The prompt for one example.

    Summaries are asked for as in TensorRT-LLM's summarize.py, on whose prompt published floors depend.
    """
    if task.kind == "summarization":
        return f"{text} TL;DR:".replace(" n't", "n't")
    return text


def scores(task: Task, texts: Sequence[str], answers: Sequence[str]) -> Floats:
    """How well each text matches its answer, from 0 to 100."""
    pairs = list(zip(texts, answers, strict=True))
    if task.kind == "exact_match":
        return np.array([100.0 if _matches(text, answer) else 0.0 for text, answer in pairs])
    try:
        from rouge_score.rouge_scorer import RougeScorer
    except ImportError:
        raise SetupError(f"summarization needs rouge-score. {INSTALL_HINT}") from None
    scorer = RougeScorer(["rouge1"])
    return np.array([100.0 * scorer.score(answer, text)["rouge1"].fmeasure for text, answer in pairs])


def _matches(text: str, answer: str) -> bool:
    # A model goes on after its answer, so keep as many clauses as the answer has.
    count = len(_CLAUSE_END.split(answer.strip().rstrip(".!?")))
    kept = _CLAUSE_END.split(text.strip())[:count]
    return _words(" ".join(kept)) == _words(answer)


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def judge_accuracy(task: Task, engine: Floats, reference: Floats) -> Finding:
    """Fail if the engine's mean score is below the task's floor, or significantly below the reference's."""
    gate = "ROUGE-1" if task.kind == "summarization" else "exact match"
    changes = engine - reference
    change = float(changes.mean())
    figures = {"engine": float(engine.mean()), "reference": float(reference.mean()), "change": change}
    summary = (
        f"{engine.mean():.1f} against the reference's {reference.mean():.1f} on {len(engine)} examples; "
        f"the change is {change:+.1f} ± {_half_width(changes, _REPORTED_TAIL):.1f} (95%)"
    )
    if task.floor is not None and engine.mean() < task.floor:
        summary += f"; the floor is {task.floor:g}"
        if reference.mean() < task.floor:
            summary += ", which the reference model misses too"
        return Finding(gate, "failed", summary, figures)
    if _dropped(task, changes):
        return Finding(gate, "failed", f"{summary}; the drop allowed is {task.tolerance:g}", figures)
    sensitivity = _least_failing_drop(task, changes, reference)
    if task.floor:
        drop_to_floor = max(0.0, float(reference.mean()) - task.floor)
        sensitivity = min(sensitivity or math.inf, drop_to_floor)
    if sensitivity is None:
        message = f"{summary}, but a score of 0 would pass too. Use more examples, or a task that the model can do."
        return Finding(gate, "inconclusive", message, figures)
    figures["sensitivity"] = sensitivity
    return Finding(gate, "passed", f"{summary}; a drop of {sensitivity:.1f} would have failed", figures)


def _least_failing_drop(task: Task, changes: Floats, reference: Floats) -> float | None:
    """Take the engine's whole score from one example after another, and give the mean drop at which it first fails."""
    worse = changes.copy()
    for example in range(len(changes)):
        worse[example] = -reference[example]
        if _dropped(task, worse):
            return -float(worse.mean())
    return None


def _dropped(task: Task, changes: Floats) -> bool:
    """Whether the score fell by more than the task's tolerance, and by more than chance would explain."""
    if changes.mean() >= -task.tolerance:
        return False
    if task.kind == "exact_match":
        # McNemar's exact test: with no real change, an example is as likely to be gained as lost.
        gained = int((changes > 0).sum())
        changed = int((changes != 0).sum())
        chance_of_so_few_gains = sum(math.comb(changed, n) for n in range(gained + 1)) / 2**changed
        return bool(chance_of_so_few_gains < ACCURACY_ALPHA)
    return bool(changes.mean() + _half_width(changes, ACCURACY_ALPHA) < -task.tolerance)


def _half_width(changes: Floats, tail: float) -> float:
    """Half of the confidence interval of the mean change, with the probability `tail` beyond each end."""
    if len(changes) < 2:
        return math.inf
    return float(t_quantile(tail, len(changes) - 1) * changes.std(ddof=1) / math.sqrt(len(changes)))
