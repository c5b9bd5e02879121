"""The direction gate's statistics, on made-up slopes whose truth is known."""

import numpy as np
import pytest

from enginegate.directions import Direction, Knob, Slopes
from enginegate.gates import direction, suspects

KNOBS = [Knob("gain", layer, block) for layer in range(6) for block in ("attention", "mlp")]
FAULTY = KNOBS.index(Knob("gain", 3, "mlp"))
TOKENS = 40


def slopes_with(prefill=0.0, decode=0.0, control=0.0, noise=0.1, shared=0.0, sequences=60, ratio=1.0, seed=0):
    """`noise` is one token's, and `shared` the part that a sequence's tokens share. Both are in units of gain."""
    random = np.random.default_rng(seed)

    def sums_and_squares(amounts):
        terms = noise * random.normal(size=(sequences, 2, TOKENS, len(KNOBS)))
        terms += shared * random.normal(size=(sequences, 1, 1, len(KNOBS)))
        terms[..., FAULTY] += np.array(amounts)[:, None]
        apart = [terms.sum(axis=2), np.square(terms).sum(axis=2)]
        return [np.concatenate([one.sum(axis=1, keepdims=True), one], axis=1) for one in apart]

    engine, engine_scatter = sums_and_squares([prefill, decode])
    controlled, control_scatter = sums_and_squares([control, control])
    scored = np.tile([2.0 * TOKENS, TOKENS, TOKENS], (sequences, 1))
    return Slopes(
        directions=[Direction(knob) for knob in KNOBS],
        engine=engine,
        control=controlled,
        engine_scatter=engine_scatter,
        control_scatter=control_scatter,
        information=np.repeat(scored[..., None], len(KNOBS), axis=2),
        scored=scored,
        log_ratios=np.full(sequences, np.log(ratio)),
    )


def leans(units=None, **how):
    slopes = slopes_with(**how)
    return direction.leans_of(slopes, units or range(len(slopes.scored)))


def judge(**how):
    return direction.judge_direction(leans(**how), 60)


def test_a_gain_far_below_the_noise_fails_and_is_placed():
    finding = judge(prefill=-0.05, decode=-0.05)
    assert finding.outcome == "failed"
    assert "layer 3, MLP: its output is 0.95 of the reference's" in finding.summary


@pytest.mark.parametrize("bias", [0, -0.1, -0.3])
@pytest.mark.parametrize("seed", range(3))
def test_the_change_that_a_pass_states_is_where_failing_begins(bias, seed):
    def with_change(change):
        return leans(prefill=bias + change, decode=bias + change, control=bias, seed=seed)

    def fail(change):
        return [direction.judge_direction(with_change(turn), 60).outcome == "failed" for turn in (change, -change)]

    (stated,) = (lean.would_fail for lean in with_change(0) if lean.is_one_block and lean.knob == KNOBS[FAULTY])
    assert all(fail(stated))
    assert not all(fail(0.75 * stated))


def test_a_fault_of_decoding_is_not_cancelled_by_the_prefill():
    finding = judge(prefill=0.06, decode=-0.06)
    assert finding.outcome == "failed"
    assert "only: its output is" in finding.summary


def test_significance_alone_is_no_failure():
    tiny = leans(prefill=0.01, decode=0.01, noise=0.005)
    assert max(lean.score for lean in tiny) > 50
    assert direction.judge_direction(tiny, 60).outcome == "passed"
    assert not direction.is_open(tiny)


def test_size_alone_is_no_failure_but_keeps_the_verdict_open():
    unsure = leans(prefill=0.045, decode=0.045, noise=0.25, seed=2)
    assert direction.judge_direction(unsure, 60).outcome == "passed"
    assert "unlikely to be chance: layer 3, MLP" in direction.judge_direction(unsure, 60).summary
    assert direction.is_open(unsure)
    assert not direction.is_open(leans(noise=0.25))


def test_what_rounding_does_to_the_control_is_no_fault():
    assert judge(prefill=-0.3, decode=-0.3, control=-0.3).outcome == "passed"
    assert judge(control=-0.3).outcome == "failed", "as noisy an engine must have that bias too"
    assert judge(control=-0.3, ratio=0.1).outcome == "passed", "one that hardly rounds need not"


def test_tokens_that_share_their_errors_count_as_one():
    shares = [abs(lean.share) for seed in range(40) for lean in leans(shared=0.2, seed=seed)]
    assert 0.2 < max(shares) < 0.7


def test_sequences_that_start_alike_count_as_one():
    alike = leans(units=[number % 5 for number in range(60)], prefill=0.5, decode=0.5)
    assert direction.judge_direction(alike, 5).outcome == "inconclusive"
    assert direction.is_open(alike)


def test_noise_that_hides_every_block_is_inconclusive():
    finding = judge(noise=3.0)
    assert finding.outcome == "inconclusive"
    assert finding.figures["smallest_change"] > direction.BLIND


def test_joined_slopes_keep_each_direction_in_its_column():
    first = slopes_with(sequences=2)
    second = slopes_with(sequences=3, seed=1)
    second.directions.reverse()
    joined = first.joined(second)
    assert joined.engine[2:] == pytest.approx(second.engine[..., ::-1])
    assert joined.engine[:2] == pytest.approx(first.engine)


def test_a_large_bias_that_the_control_shares_is_no_suspect():
    random = np.random.default_rng(0)
    moved = random.normal(size=(4000, 2, 20))
    before = 1.2 * moved + random.normal(size=moved.shape) * random.lognormal(sigma=0.4, size=(4000, 2, 1))
    tried = suspects.fit(suspects.FLATTER, before, before - moved)
    assert tried.gain == 0
    assert abs((tried.error * moved[:, 0]).mean()) < 0.02
