"""The gate's decisions on seeded rounds that have stalls, drift and a lifelong bias."""

import math
from collections import Counter

import numpy as np
import pytest

from enginegate.gates.student_t import t_quantile
from enginegate.harness.speed.measuring import MeasurementLoop
from enginegate.harness.speed.records import Key
from enginegate.harness.speed.statistics import Estimate, SpeedChange, against_runs, estimate
from enginegate.speed import Workload

KEY = Key(case="a", backend="torch", cpu="x", cores=2, workload=Workload())
METRICS = ("batch time to first token", "batch time per output token", "load throughput")


def rounds(random, loss, noise, bias=0.0, drift=0.0):
    """`loss` is one share for every metric, or one for each."""
    clock, shift = iter(range(10**6)), np.log1p(loss) + random.normal(0, bias)

    def figures(role):
        stall = random.exponential(0.5) * (random.random() < 0.03)
        logs = random.normal(0, noise, 3) + stall + drift * next(clock) + shift * (role == "engine")
        return dict(zip(METRICS, np.exp(logs * [1, 1, -1]).tolist(), strict=True))

    orders = (("engine", "baseline"), ("baseline", "engine"))
    return lambda: [{role: figures(role) for role in order} for order in orders]


def measure(more, **fields):
    loop = MeasurementLoop(key=KEY, tolerance=0.05, **fields)
    loop.take_rounds(more, math.inf)
    return loop.measurement()


def interleaved(runs, loss, noise=0.02, allowed=0.01, **faults):
    random = np.random.default_rng(0)
    return Counter(
        measure(rounds(random, loss, noise, **faults), against="b", bias=allowed).verdict for _ in range(runs)
    )


def stored(runs, loss, spread, accepted=10):
    random, verdicts = np.random.default_rng(0), Counter()
    for _ in range(runs // 10):
        past = [measure(rounds(random, 0, 0.005, spread)).run for _ in range(accepted)]
        verdicts.update(measure(rounds(random, loss, 0.005, spread), history=past).verdict for _ in range(10))
    return verdicts


@pytest.mark.parametrize(("tail", "freedom", "known"), [(0.025, 1, 12.706), (0.001, 2, 22.327), (0.0005, 120, 3.373)])
def test_t_matches_the_tables(tail, freedom, known):
    assert t_quantile(tail, freedom) == pytest.approx(known, rel=1e-3)


def test_stalls_do_not_move_an_estimate():
    calm, stalled = estimate(range(10)), estimate([*range(8), 500, 900])
    assert calm == stalled
    assert (calm.mean, calm.freedom) == (4.5, 5)


@pytest.mark.parametrize(
    ("change", "outcome"),
    [
        (SpeedChange(0.05, 0.01, 0.09), "slower"),
        (SpeedChange(0.05, -0.01, 0.11), "cannot tell"),
        (SpeedChange(0.01, 0.005, 0.015), "same"),
        (SpeedChange(-0.1, -0.2, -0.01), "faster"),
        (SpeedChange(-0.1, -0.3, 0.06), "cannot tell"),
        (SpeedChange(math.nan, math.nan, math.nan), "cannot tell"),
    ],
)
def test_words(change, outcome):
    assert change.outcome(0.05) == outcome


def test_interleaved_rounds_part_five_percent_from_nothing():
    assert interleaved(100, 0.05, bias=0.003, drift=0.005)["slower"] >= 99
    assert interleaved(100, 0, bias=0.003, drift=0.005) == {"same": 100}
    assert interleaved(10, -0.1) == {"faster": 10}


def test_the_error_rates_hold_with_no_allowance_to_help():
    assert interleaved(100, 0, noise=0.05, allowed=0)["slower"] <= 1
    one_metric = interleaved(100, np.array([0, 0, 0.05]), noise=0.03, allowed=0)
    assert one_metric["same"] + one_metric["faster"] <= 1


def test_noise_is_never_a_pass():
    assert interleaved(5, 0, noise=1) == {"cannot tell": 5}


def test_a_stored_baseline_allows_for_how_its_own_runs_differ():
    assert stored(100, 0.05, spread=0.005)["slower"] >= 95
    assert stored(100, 0, spread=0.005) == {"same": 100}


@pytest.mark.parametrize("spread", [0.01, 0.04])
def test_false_alarms_stay_rare_on_a_host_whose_runs_differ(spread):
    draws = np.random.default_rng(0).normal(0, spread, (3000, 11))
    outcomes = Counter(against_runs(Estimate(now), past, 1).outcome(0.05) for now, *past in draws)
    assert outcomes["slower"] <= 0.015 * len(draws)  # 1%, and three standard errors of the count


def test_one_accepted_run_shows_a_gross_loss_and_proves_no_pass():
    assert stored(10, 0.5, spread=0.005, accepted=1) == {"slower": 10}
    assert stored(10, 0, spread=0.005, accepted=1) == {"cannot tell": 10}


def test_a_spent_budget_still_reaches_the_first_look():
    loop = MeasurementLoop(key=KEY, tolerance=0.05, against="b")
    loop.take_rounds(rounds(np.random.default_rng(0), 0, 1), 0)
    assert len(loop.rounds) == 8
