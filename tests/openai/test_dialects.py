import pytest
import torch
from transformers import AutoTokenizer

from enginegate.backends.openai.turn import Turn, Vocabulary, complete
from enginegate.contract import Request
from enginegate.gates import probes

from .mocks import Generic, Sglang, Trtllm12, Trtllm13, Vllm

ROPE_CUT = {"rope_parameters": {"rope_type": "default", "rope_theta": 1000.0}}


@pytest.fixture
def legible(llama, edited):
    """A model that never prefers part of a character, which the plain OpenAI API could not name."""
    tokenizer = AutoTokenizer.from_pretrained(llama)
    partial = [token for token in range(len(tokenizer)) if "\ufffd" in tokenizer.decode(token)]
    return edited(llama, lambda weights: weights["lm_head.weight"].index_fill_(0, torch.tensor(partial), 0))


@pytest.mark.parametrize(
    ("kind", "gate"),
    [(Vllm, "fidelity"), (Sglang, "fidelity"), (Trtllm13, "fidelity"), (Trtllm12, "choices"), (Generic, "fidelity")],
)
def test_each_dialect_passes_a_healthy_server_and_fails_a_wrong_rope_base(kind, gate, legible, edited, serve, judged):
    outcome, found = judged(legible, serve(kind, legible), probes.ragged_batch, probes.stopping, probes.text_inputs)
    assert outcome == "passed", found
    assert gate in found

    outcome, found = judged(legible, serve(kind, edited(legible, **ROPE_CUT)), probes.ragged_batch)
    assert found[gate].outcome == "failed", found


@pytest.mark.integration
@pytest.mark.parametrize("kind", [Vllm, Sglang, Trtllm13, Trtllm12])
def test_sampling_settings_reach_the_server(kind, llama, serve, judged):
    mock = serve(kind, llama)
    outcome, found = judged(llama, mock, probes.sampling_settings, probes.shared_prefixes)
    assert outcome == "passed", found
    assert ("proof that a prefix was reused" in found["not reached"].summary) == (kind is not Vllm)
    settings = [body.get("sampling_params", body) for body in mock.bodies]
    probed = {asked["temperature"] for asked in settings if asked.get("top_k") == 16}
    assert {0.3, 2.0 if kind is Vllm else 3.0} <= probed


def test_tokens_alone_are_judged_with_their_lower_sensitivity_stated(llama, serve, judged):
    _, scored = judged(llama, serve(Vllm, llama), probes.ragged_batch)
    outcome, found = judged(llama, serve(Trtllm12, llama), probes.ragged_batch)
    assert outcome == "passed" and "fidelity" not in found
    assert found["choices"].figures["sensitivity"] > scored["fidelity"].figures["sensitivity"]
    assert "would have failed" in found["choices"].summary


def test_a_server_that_adds_no_first_token_fails_the_tokenizer_gate(llama, serve, judged):
    class NoFirstToken(Vllm):
        def tokenize(self, body):
            return {"tokens": super().tokenize(body)["tokens"][1:]}

    _, found = judged(llama, serve(NoFirstToken, llama), probes.text_inputs)
    assert found["tokenizer"].outcome == "failed"


@pytest.mark.parametrize(
    ("said", "taken"),
    [("il faut \ufffd", True), ("il faut ", True), ("il faut", True), ("il fau", False), ("il", False)],
)
def test_only_a_last_token_with_an_unfinished_character_may_be_missing_from_the_text(said, taken, pythia):
    vocabulary = Vocabulary(pythia)
    half = next(token for token in range(vocabulary.last_token) if vocabulary.decode((token,)) == " \ufffd")
    tokens = (*vocabulary.encode("il faut"), half)
    turn = Turn(tokens=tokens, text=said, stopped=False)
    (output,) = complete(Request((5,), len(tokens)), (5,), [turn], vocabulary).outputs
    assert output.text == ("il faut \ufffd" if taken else said)
