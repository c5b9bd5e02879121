import numpy as np
import pytest

from enginegate.contract import Completion, Output, Request, Sampling, Scores
from enginegate.gates.probing import Sample
from enginegate.gates.sampling import Draws, judge_sampling


def one_step(level, penalty):
    """Token 1 is in the prompt and 2 nats less likely than token 2. The engine took it."""
    scores = Scores(np.array([[1, 2, 1]]), np.array([[-3.0, -1.0, -3.0]]))
    completion = Completion((1,), (Output((1,), "", "length", scores, None),))
    sample = Sample("probe", 0, Request((1,), 1, Sampling(repetition_penalty=penalty)), completion, 1)
    return [Draws(sample, scores, np.array([level]))]


@pytest.mark.parametrize(
    ("level", "level_error", "penalty", "outcome"),
    [
        (5.5, 0.0, 0.5, "passed"),  # doubling a logit of 2.5 covers the gap
        (4.0, 0.0, 0.5, "failed"),  # doubling 1 does not
        (4.0, 0.1, 0.5, "failed"),
        (4.0, 0.5, 0.5, "passed"),  # but the engine's level may be 5.5
        (4.0, 0.5, 1.8, "failed"),  # no level makes it the best
    ],
)
def test_a_penalised_token_may_be_the_best_at_any_level_that_the_control_allows(level, level_error, penalty, outcome):
    assert judge_sampling(one_step(level, penalty), level_error).outcome == outcome
