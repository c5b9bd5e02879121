from dataclasses import replace

import numpy as np
import pytest

from enginegate.errors import CheckFailed, Inconclusive
from enginegate.gates.fidelity import judge_fidelity
from enginegate.gates.traces import Trace
from enginegate.gates.verdict import Finding, Verdict


def healthy(noise=0.03, seed=0, sequences=8, length=80):
    random = np.random.default_rng(seed)
    positions = np.arange(1, length + 1)
    return [
        Trace(
            name=f"probe #{number}",
            probe="probe",
            unit=number,
            batch=1 if number < 2 else sequences - 2,
            positions=positions,
            decoding=positions > 30,
            engine=noise * random.lognormal(0, 0.35, length),
            control=noise * random.lognormal(0, 0.35, length),
        )
        for number in range(sequences)
    ]


def worsen(traces, factor, where=lambda trace: True):
    return [replace(trace, engine=trace.engine * np.where(where(trace), factor, 1)) for trace in traces]


def test_healthy_noise_passes_and_states_what_would_have_failed():
    assert {judge_fidelity(healthy(seed=seed)).outcome for seed in range(200)} == {"passed"}
    figures = judge_fidelity(healthy()).figures
    just_over = figures["sensitivity"] / figures["error"] * 1.02
    assert judge_fidelity(worsen(healthy(), just_over)).outcome == "failed"


def test_one_bad_sequence_fails_although_the_mean_is_fine():
    finding = judge_fidelity(worsen(healthy(), 6, lambda trace: trace.name == "probe #5"))
    assert finding.outcome == "failed"
    assert "worst part (probe #5" in finding.summary
    assert finding.figures["error"] < finding.figures["sensitivity"]


def test_one_wild_token_fails():
    finding = judge_fidelity(worsen(healthy(), 200, lambda t: (t.positions == 64) & (t.name == "probe #3")))
    assert "probe #3, position 64" in finding.summary


def test_a_noisy_or_broken_control_is_inconclusive():
    assert judge_fidelity(healthy(noise=0.8)).outcome == "inconclusive"
    assert judge_fidelity([replace(t, control=t.control * np.nan) for t in healthy()]).outcome == "inconclusive"


def test_a_blind_gate_still_fails_what_it_can_see():
    assert judge_fidelity(worsen(healthy(noise=0.8), 5)).outcome == "failed"


def test_nan_and_nothing_fail():
    assert judge_fidelity(worsen(healthy(), np.nan)).outcome == "failed"
    assert judge_fidelity([]).outcome == "failed"


def test_a_verdict_with_no_finding_is_no_pass_and_failure_outranks_doubt():
    with pytest.raises(Inconclusive):
        Verdict([]).require()
    with pytest.raises(CheckFailed, match="wrong"):
        Verdict([Finding("a", "inconclusive", "blind"), Finding("b", "failed", "wrong")]).require()


def test_a_failure_names_its_trigger():
    traces = worsen(healthy(length=300), 20, lambda t: t.decoding & (t.positions >= 257) & (t.batch > 1))
    assert judge_fidelity(traces).summary.endswith("trigger: decode, from position 257, batch above 1")
