"""Real engines whose scores are cut down to what a server, or TensorRT-LLM, gives."""

from dataclasses import replace

import pytest

from enginegate.contract import Scores
from enginegate.errors import Unsupported
from enginegate.gates import probes
from enginegate.harness.engine import EngineHandle
from enginegate.harness.reference import ReferenceHandle

pytestmark = pytest.mark.integration


class Sparing(EngineHandle):
    """Keeps as many columns as `columns` says of each request, and may misread requests through `misread`."""

    def __init__(self, context, columns=lambda request: 0, misread=lambda request: request, prompts=False):
        super().__init__(context)
        self.columns, self.misread = columns, misread
        self.lacks = dict.fromkeys(["full scores", "reuse counts", *([] if prompts else ["prompt scores"])], "cut")

    def profile(self):
        return replace(super().profile(), lacks=self.lacks)

    def generate(self, requests):
        done = zip(requests, super().generate([self.misread(request) for request in requests]), strict=True)
        return [replace(c, reused_tokens=0, outputs=tuple(self.cut(r, o) for o in c.outputs)) for r, c in done]

    def cut(self, request, output):
        n = self.columns(request)
        scores = Scores(output.scores.ids[:, :n], output.scores.logprobs[:, :n]) if n else None
        return replace(
            output, scores=scores, cumulative_logprob=output.cumulative_logprob if request.beams > 1 else None
        )


def findings(engine, *sent):
    verdict = ReferenceHandle(engine.context).judge(engine.run(*sent or [probes.ragged_batch()]))
    return {finding.gate: finding for finding in verdict.findings}


def outcomes(engine, *sent):
    return {gate: found.outcome for gate, found in findings(engine, *sent).items() if found.outcome != "passed"}


@pytest.fixture
def wrong_rope(open_case, edited, llama):
    return open_case(edited(llama, rope_parameters={"rope_type": "default", "rope_theta": 5000.0}), llama, beams=3)


@pytest.mark.parametrize("probe", [probes.stopping, probes.rare_tokens, probes.shared_prefixes, probes.beams])
def test_tokens_alone_pass_and_state_their_sensitivity(open_case, probe):
    found = findings(Sparing(open_case("llama", beams=3)), probe())
    assert {finding.outcome for finding in found.values()} == {"passed"}
    assert "would have failed" in found["choices"].summary
    assert not {"fidelity", "prefix reuse"} & set(found)


def test_tokens_alone_show_a_wrong_rope_base(wrong_rope):
    assert "greedy tokens are not the reference's" in findings(Sparing(wrong_rope))["choices"].summary


def test_beam_totals_show_a_wrong_rope_base(wrong_rope):
    assert "the reference gives" in findings(Sparing(wrong_rope), probes.beams())["choices"].summary


def test_scores_of_mixed_widths_go_through_the_fidelity_gate(open_case, wrong_rope):
    def columns(request):
        return (0, 1, 6, 21)[len(request.prompt) % 4]

    assert outcomes(Sparing(open_case("llama", dtype="bfloat16"), columns, prompts=True)) == {}
    assert outcomes(Sparing(wrong_rope, lambda _: 1))["fidelity"] == "failed"


@pytest.mark.parametrize(
    ("ignored", "message"),
    [({}, "settings allow"), ({"top_k": 0}, "outside the top 16"), ({"repetition_penalty": 1.0}, "penalty")],
)
def test_sampled_tokens_must_be_allowed(open_case, ignored, message):
    engine = Sparing(open_case("llama"), misread=lambda r: replace(r, sampling=replace(r.sampling, **ignored)))
    found = findings(engine, probes.sampling_settings())["choices"]
    assert (found.outcome, message in found.summary) == ("failed" if ignored else "passed", True)


def test_tokens_alone_show_whether_an_adapter_was_on(open_case):
    context = open_case("llama", lora=1)
    probe = probes.mixed_adapters(context.artifacts.adapters)
    assert findings(Sparing(context), probe)["adapter"].outcome == "passed"
    dropping = Sparing(context, misread=lambda request: replace(request, adapter=None))
    assert outcomes(dropping, probe) == {"choices": "failed", "adapter": "failed"}


def test_missing_scores_fail_unless_the_engine_is_known_to_lack_them(open_case):
    engine = Sparing(open_case("llama"))
    del engine.lacks["full scores"]
    assert outcomes(engine) == {"outputs": "failed"}


def test_quality_needs_scores(open_case):
    engine = Sparing(open_case("llama", quant="fp8"))
    with pytest.raises(Unsupported, match="no log-probabilities"):
        ReferenceHandle(engine.context).judge_quality(engine.run(probes.ragged_batch()))
