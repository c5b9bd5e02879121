"""What other pipelines' checks say of the same engine, on the short greedy prompts that they use."""

from difflib import SequenceMatcher

from enginegate.contract import Completion, Generated
from enginegate.gates.accuracy import scores
from enginegate.harness.context import CaseContext
from enginegate.harness.engine import EngineHandle
from enginegate.harness.tasks import run_task
from enginegate.plan.schema import Task

RIVALS = ("ROUGE floor", "similarity", "top 5")
TASK = Task(kind="summarization", samples=6, max_tokens=24)
FLOOR_SHARE = 0.9
"""Real floors are typed a little under a healthy score. Here that is this share of the reference's."""
LEAST_SIMILARITY = 0.8


def ask_rivals(context: CaseContext) -> dict[str, bool]:
    run = run_task(context, EngineHandle(context), TASK, next(iter(context.artifacts.adapters), None))
    engine, reference = (scores(TASK, texts, run.answers).mean() for texts in run.texts)
    similarities = [SequenceMatcher(None, ours, theirs).ratio() for ours, theirs in zip(*run.texts, strict=True)]
    alarms = (
        engine < FLOOR_SHARE * reference,
        min(similarities) < LEAST_SIMILARITY,
        any(map(_leaves_top_five, run.engine, run.reference)),
    )
    return dict(zip(RIVALS, map(bool, alarms), strict=True))


def _leaves_top_five(completion: Completion, reference: Generated) -> bool:
    """vLLM's rule: at the first token that differs, each side's choice must be among the other's five likeliest."""
    output = completion.outputs[0]
    for step, (ours, theirs) in enumerate(zip(output.tokens, reference.tokens, strict=False)):
        if ours != theirs:
            listed = output.scores.ids[step, 1:6] if output.scores else ()
            return ours not in reference.likeliest[step] or (len(listed) == 5 and theirs not in listed)
    return False
