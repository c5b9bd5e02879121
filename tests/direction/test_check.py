"""The direction check and its suspects, through real workers."""

from dataclasses import replace

import numpy as np
import pytest

from enginegate.contract import Scores
from enginegate.errors import Unsupported
from enginegate.gates import direction, probes
from enginegate.harness import claims
from enginegate.harness.direction import run_once
from enginegate.harness.engine import EngineHandle
from enginegate.harness.observing import Observer
from enginegate.harness.reference import ReferenceHandle
from enginegate.harness.suspects import NONE_FOUND

DOWN = "model.layers.2.mlp.down_proj.weight"
HALF = {"dtype": "bfloat16", "tier": "smoke"}


def judged(engine):
    (finding,) = ReferenceHandle(engine.context).judge_direction(engine).findings
    return finding


@pytest.fixture(autouse=True)
def fewer_probes(monkeypatch):
    """The ragged batch and the first further text are enough for a miniature."""
    monkeypatch.setattr(probes, "TRIGGERS", ())


@pytest.fixture
def with_gain(open_case, edited, llama):
    return lambda gain, **fields: open_case(edited(llama, lambda weights: weights[DOWN].mul_(gain)), llama, **fields)


class Altered(EngineHandle):
    """Changes each completion on its way out."""

    def __init__(self, context, change):
        super().__init__(context)
        self.change = change

    def generate(self, requests):
        return [self.change(completion) for completion in super().generate(requests)]


def test_a_fault_that_the_fidelity_gate_passes_fails_and_is_named(with_gain):
    context = with_gain(0.975, **HALF)
    engine = EngineHandle(context)
    assert ReferenceHandle(context).judge(run_once(engine, probes.ragged_batch())).outcome == "passed"
    finding = judged(engine)
    assert finding.outcome == "failed"
    first = context.check.suspects[0]
    assert (first["layer"], first["block"]) == (2, "mlp")
    assert first["sentence"].startswith("layer 2, MLP: its output is 0.9")
    assert f"cause: {first['sentence']}" in finding.summary and f"files: {DOWN}" in finding.summary
    assert context.check.by_layer["blocks"]["mlp"][2] < -1


def test_the_change_that_a_healthy_engines_pass_states_does_fail(open_case, with_gain):
    context = open_case("llama", **HALF)
    finding = judged(EngineHandle(context))
    assert (finding.outcome, context.check.suspects) == ("passed", None)
    assert "any of the 8 blocks" in finding.summary and claims.DIRECTION in context.check.judged
    stated = finding.figures["smallest_change_worst"]
    assert judged(EngineHandle(with_gain(1 + stated, **HALF))).outcome == "failed"


def test_the_fitted_size_of_a_rotary_fault_is_its_own(open_case, edited, llama, monkeypatch):
    slower = {"rope_type": "linear", "factor": 1.002, "rope_theta": 1e4}
    context = open_case(edited(llama, rope_parameters=slower), llama, tier="smoke")
    seen = []
    judge = direction.judge_direction
    monkeypatch.setattr(direction, "judge_direction", lambda leans, count: seen.extend(leans) or judge(leans, count))
    judged(EngineHandle(context))
    (lean,) = (lean for lean in seen if (lean.knob.kind, lean.phase) == ("rotary speed", "both"))
    assert lean.amount == pytest.approx(-0.002, rel=0.6)


def test_a_large_fault_is_named_by_the_first_check_that_fails(with_gain):
    context = with_gain(0.5, **HALF)
    verdict = ReferenceHandle(context).judge(EngineHandle(context).run(probes.ragged_batch()))
    assert "cause: layer 2, MLP: its output is 0.50 of the reference's" in verdict.findings[0].summary


def test_an_error_that_no_block_explains_names_none(open_case):
    random = np.random.default_rng(0)

    def noisier(completion):
        scores = completion.prompt_scores
        if scores is None:
            return completion
        noise = 0.3 * abs(random.normal(size=scores.logprobs.shape))
        return replace(completion, prompt_scores=Scores(scores.ids, scores.logprobs - noise))

    context = open_case("llama", **HALF)
    verdict = ReferenceHandle(context).judge(Altered(context, noisier).run(probes.ragged_batch()))
    assert NONE_FOUND in verdict.findings[0].summary
    assert context.check.suspects == []


def test_a_malformed_answer_to_a_probe_that_only_this_check_sends_fails(open_case):
    finding = judged(Altered(open_case("llama", **HALF), lambda completion: replace(completion, outputs=())))
    assert (finding.gate, finding.outcome) == ("outputs", "failed")


def test_gradients_that_are_not_finite_are_no_pass(open_case, monkeypatch):
    slopes = Observer.slopes

    def spoiled(*arguments, **options):
        found = slopes(*arguments, **options)
        found.engine[0, :, 0] = np.nan
        return found

    monkeypatch.setattr(Observer, "slopes", spoiled)
    with pytest.raises(Unsupported, match="not all finite"):
        judged(EngineHandle(open_case("llama", **HALF)))


def test_a_gate_that_sees_nothing_skips_and_claims_nothing(open_case, monkeypatch):
    monkeypatch.setattr(direction, "BLIND", 0.001)
    context = open_case("llama", **HALF)
    with pytest.raises(Unsupported, match="cannot tell a wrong block from rounding, since a typical block"):
        judged(EngineHandle(context))
    assert claims.DIRECTION not in context.check.judged


@pytest.mark.integration
def test_a_recording_is_judged_with_the_same_suspect(command, edited, llama):
    weak = edited(llama, lambda weights: weights[DOWN].mul_(0.975))
    flags = ["check", weak, "--reference", llama, "--dtype", "bfloat16", "--tier", "smoke", "-k", "direction"]
    assert command(*flags, "--record", "run.zip").returncode == 3
    done = command("judge", "run.zip", "--reference-memory", "0.001")
    (check,) = done.summary["cases"]
    assert done.returncode == 1, done.stdout + done.stderr
    assert [(suspect["layer"], suspect["block"]) for suspect in check["suspects"]] == [(2, "mlp")]
