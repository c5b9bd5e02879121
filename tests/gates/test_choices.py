import numpy as np
import pytest

from enginegate.contract import Completion, Output, Request, Sampling, Scores
from enginegate.gates.choices import Chosen, judge_choices
from enginegate.gates.probing import Sample
from enginegate.gates.traces import Trace


def simulated(seed, error, control=0.03, sequences=6, steps=16, lead=0.0, sampling=None, pick=None):
    """An engine that adds heavy-tailed noise of that size to the reference, and takes the best token."""
    random, outputs = np.random.default_rng(seed), []
    for number in range(sequences):
        logits = -np.sort(-random.normal(0, 2.5, (steps, 200)))
        logits[:, 0] += lead
        logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        noisy = logprobs + error * random.lognormal(0, 0.3, (steps, 1)) * random.normal(size=logits.shape)
        picks = noisy.argmax(axis=1) if pick is None else np.full(steps, pick)
        columns = np.column_stack([picks, np.tile(np.arange(20), (steps, 1))])
        scores = Scores(columns + 200 * np.arange(steps)[:, None], np.take_along_axis(logprobs, columns, axis=1))
        output = Output(tuple(scores.ids[:, 0]), "", "length", None, None)
        trace = Trace(
            name=f"probe #{number}",
            probe="probe",
            unit=number,
            positions=np.arange(steps) + 1,
            decoding=np.arange(steps) > 0,
            engine=scores.logprobs[:, 1] - scores.logprobs[:, 0],
            control=control * random.lognormal(0, 0.3, steps),
        )
        sample = Sample("probe", number, Request((1,), steps, sampling or Sampling()), Completion((1,), (output,)), 1)
        outputs.append(
            Chosen(
                sample=sample,
                output=output,
                reference=scores,
                normaliser=np.zeros(steps),
                trace=trace,
                chosen_noise=trace.control,
            )
        )
    return outputs


def test_noise_within_the_margin_passes():
    assert {judge_choices(simulated(seed, 0.04)).outcome for seed in range(10)} == {"passed"}


def test_the_stated_sensitivity_is_where_engines_begin_to_fail():
    stated = judge_choices(simulated(0, 0.03)).figures["sensitivity"]
    failures = [
        sum(judge_choices(simulated(seed, stated * factor)).outcome == "failed" for seed in range(8))
        for factor in (0.3, 2.5)
    ]
    assert failures == [0, 8]


@pytest.mark.parametrize("blinding", [{"control": 0.5}, {"lead": 8.0}, {"sampling": Sampling(temperature=1.0)}])
def test_a_blind_gate_is_inconclusive_unless_fidelity_judges_the_run(blinding):
    outputs = simulated(0, 0.03, **blinding)
    assert (judge_choices(outputs).outcome, judge_choices(outputs, alone=False).outcome) == ("inconclusive", "passed")


def test_one_tipped_tie_is_not_counted_again_each_time_that_it_is_met():
    (tipped,) = simulated(0, 0.0, sequences=1, steps=1, pick=1)
    tipped.reference.logprobs[0, [0, 2]] = tipped.reference.logprobs[0, 1] - 0.1
    assert judge_choices([tipped] * 40, alone=False).outcome == "passed"


@pytest.mark.parametrize(("pick", "outcome"), [(0, "passed"), (60, "failed")])
@pytest.mark.parametrize("limit", [{"top_k": 3}, {"top_p": 0.2}])
def test_sampled_tokens_must_be_within_their_limit(pick, outcome, limit):
    outputs = simulated(0, 0.0, sampling=Sampling(temperature=1.0, **limit), pick=pick)
    assert judge_choices(outputs, alone=False).outcome == outcome
