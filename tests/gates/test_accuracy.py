import numpy as np
import pytest

from enginegate.gates.accuracy import judge_accuracy, scores
from enginegate.plan.schema import Task

SUMMARIES, ANSWERS = Task(kind="summarization"), Task(kind="exact_match")
RANDOM = np.random.default_rng(0)
ROUGE = RANDOM.uniform(20, 40, 20)
NOISE = RANDOM.normal(0, 3, 20)
RIGHT = np.array([100.0] * 28 + [0.0] * 4)


def test_scores():
    assert scores(SUMMARIES, ["the cat sat"], ["the cat ran away"]) == pytest.approx([100 * 4 / 7])
    texts = [" Paris.\nThe next", "paris, France", "Parisian", "not Paris", "3.5", "-3", "St. Louis. Then"]
    answers = ["Paris", "Paris", "Paris", "Paris", "3", "3", "St. Louis"]
    assert list(scores(ANSWERS, texts, answers)) == [100, 100, 0, 0, 0, 0, 100]


@pytest.mark.parametrize(
    ("task", "engine", "reference", "outcome"),
    [
        (SUMMARIES, ROUGE + NOISE, ROUGE, "passed"),
        (SUMMARIES, ROUGE + NOISE - 8, ROUGE, "failed"),
        (Task(kind="summarization", tolerance=10), ROUGE + NOISE - 8, ROUGE, "passed"),
        (Task(kind="summarization", floor=45), ROUGE, ROUGE, "failed"),
        (SUMMARIES, ROUGE[:2], ROUGE[:2], "inconclusive"),
        (ANSWERS, np.roll(RIGHT, 2), RIGHT, "passed"),
        (ANSWERS, RIGHT * (np.arange(32) > 20), RIGHT, "failed"),
        (ANSWERS, RIGHT * 0, RIGHT * 0, "inconclusive"),
    ],
)
def test_the_engine_is_paired_with_the_reference(task, engine, reference, outcome):
    finding = judge_accuracy(task, engine, reference)
    assert finding.outcome == outcome
    assert "(95%)" in finding.summary
    assert ("would have failed" in finding.summary) == (outcome == "passed")
