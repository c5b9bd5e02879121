"""A mixture of experts in half precision: how often it gets a probe, and what its passes leave to another check."""

import itertools
from dataclasses import replace

import pytest

from enginegate.gates import fidelity, routing
from enginegate.gates.probing import Probe, Run
from enginegate.harness import claims
from enginegate.harness.engine import EngineHandle
from enginegate.harness.reference import ReferenceHandle
from enginegate.harness.scoring import Scorers


def script(context):
    context.send(*(context.request(12, max_tokens=2, score_prompt=True) for _ in range(4)))


SHORT = Probe("short", script)
FIXED = Probe("fixed", script, varies=False)


@pytest.fixture
def context(open_case):
    return open_case("mixtral", dtype="bfloat16")


@pytest.fixture
def always_open(monkeypatch):
    monkeypatch.setattr(routing, "is_open", lambda *_: True)


def test_a_clear_pass_takes_one_round(context):
    run = EngineHandle(context).run(SHORT)
    ReferenceHandle(context).judge(run).require()
    assert (len(run.samples), context.check.judged) == (4, {claims.OUTPUTS})


def test_an_open_verdict_gets_new_text_four_times_and_every_round_is_counted(context, always_open, monkeypatch):
    engine = EngineHandle(context)
    profile = replace(engine.profile(), counted=("reused tokens",))
    counter = itertools.count(step=5)
    monkeypatch.setattr(engine, "profile", lambda: profile)
    monkeypatch.setattr(engine, "_counts", lambda _: {"reused tokens": next(counter)})
    run = engine.run(SHORT, FIXED)
    assert len(run.samples) == 8
    verdict = ReferenceHandle(context).judge(run)
    assert len({sample.name for sample in run.samples}) == 20
    assert len({sample.request.prompt for sample in run.samples}) > 16
    assert "over 260 tokens" in verdict.findings[0].summary
    assert run.counts == {"short": {"reused tokens": 20}, "fixed": {"reused tokens": 5}}


def test_a_run_that_the_test_changed_is_judged_as_it_was_left(context, always_open):
    run = EngineHandle(context).run(SHORT)
    run.samples.pop()
    ReferenceHandle(context).judge(run)
    assert len(run.samples) == 3


def test_a_recording_run_sends_every_round_at_once(context, monkeypatch):
    monkeypatch.setattr(context.session, "recording", True)
    assert len(EngineHandle(context).run(SHORT).samples) == 16


def test_the_spread_is_measured_and_does_not_depend_on_the_run(context, open_case):
    spread = Scorers(context, EngineHandle(context).run(SHORT)).spread
    other = open_case("mixtral", dtype="bfloat16", seed=7)
    assert spread == Scorers(other, Run(other.case.settings)).spread > fidelity.SEQUENCE_SPREAD


def test_a_noisy_control_leaves_small_defects_to_the_direction_check(context, monkeypatch):
    monkeypatch.setattr(fidelity, "BLIND", 0.01)
    verdict = ReferenceHandle(context).judge(EngineHandle(context).run(SHORT))
    assert (verdict.outcome, claims.LEFT_TO_DIRECTION in context.check.judged) == ("passed", True)
    assert verdict.findings[0].summary.endswith("small defects are left to the direction check.")


def test_a_dense_model_and_a_variant_keep_the_plain_limit(context, open_case):
    dense = open_case("llama", dtype="bfloat16")
    variant = Run(context.case.settings.replace(dtype="float16"))
    assert Scorers(dense, Run(dense.case.settings)).blind_with_direction == fidelity.BLIND
    assert Scorers(context, variant).blind_with_direction == fidelity.BLIND
