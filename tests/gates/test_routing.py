"""The spread of a mixture of experts, and when its verdict is open."""

import numpy as np
import pytest
from tests.gates.test_choices import simulated
from tests.gates.test_fidelity import healthy, worsen

from enginegate.contract import Sampling
from enginegate.gates.choices import judge_choices
from enginegate.gates.fidelity import judge_fidelity
from enginegate.gates.routing import is_open, measured_spread
from enginegate.gates.verdict import Finding


def sequences(scatter, seed=0):
    levels = np.random.default_rng(seed).lognormal(-3, scatter, 32)
    return [np.full(32, level) for level in levels]


def opens(traces=(), chosen=(), others=(), spread=0.45, with_direction=0.5, rounds=1):
    return is_open(traces, chosen, others, spread, 0.5, with_direction, rounds)


def test_the_spread_is_seldom_below_that_of_two_independent_arithmetics_and_never_far_above():
    shares = np.array([measured_spread(sequences(0.15, seed), 0.12) for seed in range(200)]) / (0.15 * 2**0.5)
    assert np.mean(shares < 1) < 0.3
    assert shares.max() < 1.6


def test_a_steady_or_overflowing_control_gets_the_least_spread():
    assert measured_spread(sequences(0.01), 0.12) == 0.12
    assert measured_spread([*sequences(0.5), np.full(32, np.inf)], 0.2) == 0.2


def test_routes_that_the_control_changes_on_purpose_cannot_blind_the_gate():
    assert measured_spread(sequences(1.0), 0.12) == 0.45


@pytest.mark.parametrize(
    ("factor", "outcome", "expected"), [(1, "passed", False), (2.6, "passed", True), (9, "failed", False)]
)
def test_only_a_pass_that_more_sequences_could_fail_is_open(factor, outcome, expected):
    traces = worsen(healthy(), factor)
    assert (judge_fidelity(traces, spread=0.45).outcome, opens(traces)) == (outcome, expected)


def test_a_doubt_about_one_pooled_slice_is_enough():
    traces = worsen(healthy(), 7, lambda trace: trace.decoding & (trace.batch == 1))
    assert (judge_fidelity(traces, spread=0.45).outcome, opens(traces)) == ("passed", True)


@pytest.mark.parametrize(
    ("noise", "with_direction", "expected"),
    [(0.18, 0.5, True), (0.18, 2, True), (0.4, 0.5, False), (0.4, 2, False), (0.7, 2, True), (1.5, 2, False)],
)
def test_a_blind_gate_is_open_only_if_more_sequences_could_make_it_see(noise, with_direction, expected):
    assert opens(healthy(noise), with_direction=with_direction) == expected


def test_an_overflow_is_not_open():
    assert not opens(healthy(np.nan), others=[Finding("adapter", "inconclusive", "hidden")])


def test_an_adapter_that_the_noise_hides_is_open():
    assert opens(healthy(), others=[Finding("adapter", "inconclusive", "hidden")])


@pytest.mark.parametrize(
    ("engine", "outcome", "expected"),
    [
        ({"error": 0.01, "control": 0.01, "sequences": 12}, "passed", False),
        ({"error": 0.1, "control": 0.01, "sequences": 6}, "passed", True),
        ({"error": 2.0, "control": 0.01}, "failed", False),
        ({"error": 0.03, "control": 0.1, "sequences": 1}, "inconclusive", True),
        ({"error": 0.03, "control": 0.8}, "inconclusive", False),
        ({"error": 0.03, "sampling": Sampling(temperature=1.0)}, "inconclusive", False),
    ],
)
def test_tokens_alone_leave_it_open_in_the_same_ways(engine, outcome, expected):
    chosen = simulated(0, **engine)
    assert (judge_choices(chosen, spread=0.45).outcome, opens(chosen=chosen)) == (outcome, expected)
