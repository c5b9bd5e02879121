"""The streamed reference, on the CPU. benchmarks/streaming.py shows it on a GPU."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from enginegate.artifacts.miniatures import CONFIGS, miniature_config
from enginegate.contract import Adapter, Query, Question, ReferenceDevice, Request, Scorer
from enginegate.errors import GpuFull, InputError
from enginegate.gates import probes
from enginegate.harness.engine import EngineHandle
from enginegate.harness.reference import ReferenceHandle
from enginegate.modeling import synthetic
from enginegate.modeling.deferred import Deferred
from enginegate.modeling.loading import load_model
from enginegate.modeling.reference import audit, memory, streaming
from enginegate.modeling.reference import reference_worker as worker
from enginegate.modeling.weights.stored import stored_parts

RESIDENT = ReferenceDevice("cpu")
CAPPED = ReferenceDevice("cpu", memory_bytes=1)
SEQUENCES = [tuple(range(10, 10 + length)) for length in (1, 7, 40)]
LLAMA4 = miniature_config("llama") | {
    "model_type": "llama4_text",
    "head_dim": 64,
    "intermediate_size_mlp": 256,
    "num_local_experts": 4,
    "attention_chunk_size": 16,
}


@pytest.fixture(autouse=True)
def fresh_worker():
    yield
    forget()


def forget():
    worker.release()
    worker._answers.clear()


def questions_for(*scorers, adapters=(None,), sequences=SEQUENCES):
    queries = [Query(tokens, np.array(tokens)[:, None], adapter, 20) for tokens in sequences for adapter in adapters]
    return [Question(query, scorers) for query in queries]


def scores(device, questions):
    """Each scorer's log-probabilities, at all positions of all questions."""
    forget()
    rows = worker.ask(device, questions)
    assert worker.memory()[0] == (device is CAPPED)
    return [np.concatenate([answer.logprobs for answer in column]) for column in zip(*rows, strict=True)]


def assert_streamed_equals_resident(folder, adapters=(None,)):
    exact = Scorer(folder=folder)
    questions = questions_for(exact, replace(exact, dtype="bfloat16", control=True), adapters=adapters)
    resident, resident_control = scores(RESIDENT, questions)
    streamed, streamed_control = scores(CAPPED, questions)
    assert abs(streamed - resident).max() < 2e-4
    noise = [np.median(abs(control - resident)) for control in (resident_control, streamed_control)]
    assert noise[0] > 1e-3
    assert noise[1] == pytest.approx(noise[0], rel=0.3)
    return streamed


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "gpt_oss", "gemma3", "nemotron_h"])
def test_streamed_scores_equal_resident_ones(open_case, family):
    assert_streamed_equals_resident(open_case(family).artifacts.source)


@pytest.mark.integration
@pytest.mark.parametrize("family", [*CONFIGS, "llama4"])
def test_so_they_do_in_every_family_with_adapters(tmp_path, family):
    synthetic.make_miniature(LLAMA4 if family == "llama4" else miniature_config(family), tmp_path / "model")
    synthetic.make_adapters(tmp_path / "model", (), 1, 0, "float32", tmp_path)
    assert_streamed_equals_resident(tmp_path / "model", (None, Adapter("one", tmp_path / "adapter0")))


def test_each_sequence_of_a_pass_has_its_own_adapter(open_case):
    artifacts = open_case("mixtral", lora=2).artifacts
    adapters = (None, *artifacts.adapters, artifacts.prompt_adapter())
    streamed = assert_streamed_equals_resident(artifacts.source, adapters)
    assert len({round(first, 3) for first in streamed[: len(adapters), 0]}) == len(adapters)


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_of_the_experts_is_applied(open_case, tmp_path):
    import peft

    folder = open_case("mixtral").artifacts.source
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=targets, init_lora_weights=False)
    peft.get_peft_model(load_model(folder, "float32"), config).save_pretrained(tmp_path)
    streamed = assert_streamed_equals_resident(folder, (None, Adapter("experts", tmp_path)))
    assert abs(streamed[0] - streamed[1]).max() > 0.01


def test_a_pytorch_file_is_streamed_too(llama, edited):
    folder = edited(llama)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_streamed_equals_resident(folder)


def test_every_matrix_is_read_once_for_all_sequences_and_scorers(open_case, bytes_read):
    folder = open_case("mixtral").artifacts.source
    exact = Scorer(folder=folder)
    scores(CAPPED, questions_for(exact, replace(exact, dtype="bfloat16", control=True), replace(exact, near_tie=0.02)))
    matrices = [part for part in stored_parts(folder).values() if len(part.shape) > 1]
    assert {bytes_read[part] / part.nbytes for part in matrices} == {1}


def test_an_expert_that_no_token_chose_is_not_read(open_case, bytes_read):
    folder = open_case("mixtral").artifacts.source
    scores(CAPPED, questions_for(Scorer(folder=folder), sequences=[(10,)]))
    experts = [part for name, part in stored_parts(folder).items() if ".experts." in name]
    assert sum(part in bytes_read for part in experts) == len(experts) // 2  # two of four


def test_no_more_than_a_layer_and_one_expert_are_ever_widened(open_case, monkeypatch):
    folder = open_case("mixtral").artifacts.source
    scorer = Scorer(folder=folder)
    model = worker._models.get(CAPPED, [scorer])[scorer].model
    held = []

    def measure(*_):
        matrices = [weight for weight in model.parameters() if weight.ndim > 1]
        held.append(sum(not isinstance(weight, Deferred) for weight in matrices))

    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(measure)
    monkeypatch.setattr(streaming, "_GROUP_BYTES", 1)
    worker.ask(CAPPED, questions_for(scorer))
    assert set(held) == {1, 3, 5}  # the head; an expert; attention and the router
    measure()
    assert held[-1] == 0


def test_sequences_that_do_not_fit_together_go_in_several_passes(llama, bytes_read, monkeypatch):
    questions = questions_for(Scorer(folder=llama))
    (resident,) = scores(RESIDENT, questions)
    monkeypatch.setattr(memory.Models, "waiting_room", lambda *_: 10 * 24 * 256)  # for ten tokens
    (streamed,) = scores(CAPPED, questions)
    assert np.array_equal(streamed, resident)
    head = stored_parts(llama)["lm_head.weight"]
    assert bytes_read[head] == 2 * head.nbytes


def test_a_control_gets_the_references_tokens_whatever_was_remembered(llama):
    exact = Scorer(folder=llama)
    control = replace(exact, dtype="bfloat16", control=True)
    scored = Query((5, 6, 7), np.array([[1, 2]]))
    worker.score(CAPPED, exact, [scored])
    _, (ours, theirs) = worker.ask(CAPPED, [Question(scored, (exact, control)), *questions_for(exact, control)[:1]])
    assert np.array_equal(ours.ids, theirs.ids)


def test_the_cache_of_a_generating_sequence_counts_towards_its_pass(llama, bytes_read, monkeypatch):
    monkeypatch.setattr(memory.Models, "waiting_room", lambda *_: 10 * 24 * 256)
    worker.generate(CAPPED, Scorer(folder=llama), [Request((5, 6, 7, first), 1) for first in (8, 9)], ())
    head = stored_parts(llama)["lm_head.weight"]
    assert bytes_read[head] == 2 * head.nbytes


def test_the_audit_of_a_large_tensor_goes_block_by_block(llama, edited, monkeypatch):
    def spoil(tensors):
        tensors["model.embed_tokens.weight"][-100:] *= 2

    def embedding_audit():
        audits = audit.audit_weights(Scorer(folder=llama, export=copy), llama, torch.device("cpu"))
        (found,) = [one for one in audits if one.error > 0]
        return found.error, found.gain

    copy = edited(llama, spoil)
    whole = embedding_audit()
    monkeypatch.setattr(audit, "_VALUES_AT_ONCE", 1000)
    assert whole == pytest.approx((1, 1.1), abs=0.01)
    assert embedding_audit() == pytest.approx(whole, rel=1e-4)


@pytest.mark.parametrize("family", ["llama", "nemotron_h"])
def test_a_streamed_model_generates_what_a_resident_one_does(open_case, family):
    scorer = Scorer(folder=open_case(family).artifacts.source)
    requests = [Request(tokens, 2 + row) for row, tokens in enumerate(SEQUENCES)]
    resident = worker.generate(RESIDENT, scorer, requests, ())
    forget()
    assert worker.generate(CAPPED, scorer, requests, ()) == resident
    assert [len(one.tokens) for one in resident] == [2, 3, 4]


def test_a_file_that_is_cut_short_meanwhile_is_named(llama, edited):
    scorer = Scorer(folder=edited(llama))
    worker._models.get(CAPPED, [scorer])
    with (scorer.folder / "model.safetensors").open("r+b") as file:
        file.truncate(3_000_000)
    with pytest.raises(InputError, match=r"model\.safetensors is damaged"):
        worker.ask(CAPPED, questions_for(scorer))


def test_only_the_files_that_the_index_lists_are_read(llama, edited):
    folder = edited(llama)
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    save_file({name: 2 * weight for name, weight in weights.items()}, folder / "older.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "model-1.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_streamed_equals_resident(folder)


def test_a_full_gpu_is_tried_streamed_then_with_fewer_sequences_and_then_given_up():
    models = memory.Models()
    tries = []

    def work():
        tries.append((models._must_stream, models._waiting_share))
        raise RuntimeError("CUDA out of memory")

    with pytest.raises(GpuFull, match="one layer at a time"):
        models.within_memory(ReferenceDevice("cuda"), work)
    assert tries == [(False, 0.4), (True, 0.4), (True, 0.1), (True, 0.025)]


@pytest.fixture
def capped(session, monkeypatch):
    """The session's reference streams. Gives a function that counts the passes that it has made."""
    monkeypatch.setattr(session, "reference_memory_gb", 1e-6)
    session.pool.end("reference")

    def passes(context):
        count = """
from unittest import mock
from enginegate.modeling.reference import reference_worker as worker
if not isinstance(worker.run_together, mock.Mock):
    worker.run_together = mock.Mock(wraps=worker.run_together)
"""
        context.ask_reference("builtins:exec", count)
        module = "__import__('sys').modules['enginegate.modeling.reference.reference_worker']"
        return context.ask_reference("builtins:eval", f"{module}.run_together.call_count")

    yield passes
    session.pool.end("reference")


@pytest.mark.integration
def test_prepared_runs_are_all_judged_in_one_pass(open_case, capped):
    context = open_case("mixtral", lora=1)
    engine = EngineHandle(context)
    chosen = (probes.ragged_batch(), probes.sampling_settings(), probes.mixed_adapters(context.artifacts.adapters))
    runs = [engine.run(probe) for probe in chosen]
    reference = ReferenceHandle(context)
    assert capped(context) == 0
    reference.prepare(runs)
    assert [reference.judge(run).outcome for run in runs] == ["passed"] * 3
    assert capped(context) == 1


@pytest.mark.integration
def test_a_quantized_case_gets_the_same_findings_streamed(open_case, session, capped, monkeypatch):
    def figures():
        context = open_case("llama", quant="int4_awq", kv_cache="fp8")
        run = EngineHandle(context).run(probes.ragged_batch())
        reference = ReferenceHandle(context)
        verdicts = (reference.judge(run), reference.judge_quality(run), reference.judge_scales())
        assert [verdict.outcome for verdict in verdicts] == ["passed"] * 3
        streamed, _ = context.ask_reference(worker.memory)
        return streamed, [str(finding) for verdict in verdicts for finding in verdict.findings]

    was_streamed, streamed = figures()
    session.pool.end("reference")
    monkeypatch.setattr(session, "reference_memory_gb", None)
    assert figures() == (False, streamed)
    assert was_streamed
