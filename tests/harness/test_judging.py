"""Real engines in real workers, judged by the real reference."""

from dataclasses import replace

import pytest

from enginegate.artifacts.miniatures import CONFIGS
from enginegate.contract import Chat
from enginegate.gates import probes
from enginegate.harness.checks import run_checks
from enginegate.harness.engine import EngineHandle
from enginegate.harness.reference import ReferenceHandle
from enginegate.plan.schema import Task

DOWN = "model.layers.1.mlp.down_proj"


def judge(context, probe=None):
    return ReferenceHandle(context).judge(EngineHandle(context).run(probe or probes.ragged_batch()))


def failures(verdict):
    return {finding.gate: finding.summary for finding in verdict.findings if finding.outcome == "failed"}


def halve_rope(edited, llama):
    return edited(llama, rope_parameters={"rope_type": "default", "rope_theta": 5000.0})


@pytest.mark.parametrize("family", CONFIGS)
def test_each_miniature_passes_and_a_small_defect_in_it_fails(open_case, edited, family):
    def weaken(weights):
        last_matrix = sorted(name for name, tensor in weights.items() if ".1." in name and tensor.ndim == 2)[-1]
        weights[last_matrix][::2] *= 0.98  # in Gemma 3, a norm would undo a change to every row

    context = open_case(family)
    judge(context).require()
    assert "fidelity" in failures(judge(open_case(edited(context.artifacts.source, weaken), reference=family)))


@pytest.mark.parametrize("settings", [{"dtype": "bfloat16"}, {"quant": "int4_awq"}], ids=str)
def test_a_halved_rope_base_shows_through_low_precision(open_case, edited, llama, settings):
    assert "worst part" in failures(judge(open_case(halve_rope(edited, llama), llama, **settings)))["fidelity"]


def test_a_control_too_noisy_to_see_is_inconclusive(open_case):
    assert judge(open_case("EleutherAI/pythia-14m", dtype="bfloat16")).outcome == "inconclusive"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["keys that match nothing", "some keys missing", "all zeros"])
def test_an_adapter_that_does_nothing_is_no_pass(open_case, edited, llama, how):
    def spoil(weights):
        for name in list(weights):
            if how == "all zeros":
                weights[name].zero_()
            elif how == "some keys missing":
                weights.pop(name) if ".mlp." in name and "lora_B" in name else None
            else:
                weights[name.replace("base_model.model.", "base_model.model.wrapper.")] = weights.pop(name)

    good = open_case("llama", lora=1).artifacts.adapters[0].path
    context = open_case("llama", adapters=(str(edited(good, spoil)),))
    verdict = judge(context, probes.mixed_adapters(context.artifacts.adapters))
    # An engine that serves an adapter of zeros has done nothing wrong.
    outcome = "inconclusive" if how == "all zeros" else "failed"
    objections = {found.gate: found.outcome for found in verdict.findings if found.outcome != "passed"}
    assert objections == {"adapter": outcome}


def test_an_engine_that_drops_adapters_fails(open_case, monkeypatch):
    generate = EngineHandle.generate
    monkeypatch.setattr(
        EngineHandle, "generate", lambda self, rs: generate(self, [replace(r, adapter=None) for r in rs])
    )
    context = open_case("llama", lora=2)
    assert set(failures(judge(context, probes.mixed_adapters(context.artifacts.adapters)))) == {"adapter", "fidelity"}


@pytest.mark.parametrize(
    ("tensor", "factor", "message"),
    [
        (f"{DOWN}.weight_scale", 1.1, "1.10 times as large"),
        ("model.norm.weight", 1.02, "model.norm.weight is 2."),
        (f"{DOWN}.weight_scale", -1, "not a positive number"),
        (f"{DOWN}.input_scale", 0.02, "clips"),
        ("model.layers.2.self_attn.k_proj.k_scale", 1e5, "values reach only"),
    ],
)
def test_a_wrong_exported_scale_fails(open_case, edited, tensor, factor, message):
    settings = {"quant": "fp8", "kv_cache": "fp8"}
    export = edited(EngineHandle(open_case("llama", **settings)).folder, lambda weights: weights[tensor].mul_(factor))
    assert (
        message
        in failures(ReferenceHandle(open_case("llama", engine=str(export), **settings)).judge_scales())["scales"]
    )


def test_bad_calibration_fails_quality_although_execution_is_right(open_case, edited):
    def shrink(weights):
        for name in weights:
            if name.endswith("input_scale"):
                weights[name] /= 8

    context = open_case(
        "llama", quant="fp8", engine=str(edited(EngineHandle(open_case("llama", quant="fp8")).folder, shrink))
    )
    run, reference = EngineHandle(context).run(probes.ragged_batch()), ReferenceHandle(context)
    assert (reference.judge(run).outcome, reference.judge_quality(run).outcome) == ("passed", "failed")


def test_the_users_quality_budget_binds(open_case):
    context = open_case("llama", quant="fp8", quality_budget=0.01)
    assert "quality" in failures(
        ReferenceHandle(context).judge_quality(EngineHandle(context).run(probes.ragged_batch()))
    )


@pytest.mark.integration
def test_transformers_wrong_pipeline_stages_for_pythia_come_out_red(open_case):
    """When this fails, transformers has been fixed: add Pythia to the PP matrix and update docs/backends.md."""
    assert "fidelity" in failures(judge(open_case("EleutherAI/pythia-70m", pp=2)))


def test_a_window_that_only_the_model_under_test_has_is_probed(open_case, edited):
    mixtral = open_case("mixtral").artifacts.source
    context = open_case(edited(mixtral, sliding_window=600), reference=edited(mixtral, sliding_window=None))
    assert "from position 60" in failures(judge(context, probes.long_prompts()))["fidelity"]


def test_wrong_embeddings_of_rare_tokens_fail(open_case, edited, llama):
    broken = edited(llama, lambda weights: weights["model.embed_tokens.weight"][-1:].mul_(1.5))
    assert "fidelity" in failures(judge(open_case(broken, llama), probes.rare_tokens()))


def test_boundaries_beyond_the_engines_limits_are_listed(open_case):
    verdict = judge(open_case("phi3", max_seq_len=160), probes.long_prompts())
    assert "the RoPE limit at 192; positions from 160 to 1024" in str(verdict.findings[-1])


def test_the_users_own_prompts_are_judged(open_case, edited, llama):
    probe = probes.user_prompts(["Hello there", Chat((("user", "Hi"),)), "word " * 2000])
    healthy = judge(open_case("llama"), probe)
    assert healthy.outcome == "passed"
    assert "prompt 3 past its first 1008" in str(healthy.findings[-1])
    assert "fidelity" in failures(judge(open_case(halve_rope(edited, llama), llama), probe))


@pytest.mark.integration
def test_task_accuracy_passes_a_real_model_and_fails_a_ruined_one(open_case, edited):
    def outcome(context):
        task = Task(kind="summarization", max_tokens=16)
        return ReferenceHandle(context).judge_accuracy(EngineHandle(context), task).outcome

    healthy = open_case("EleutherAI/pythia-70m")
    ruined = edited(healthy.artifacts.source, lambda weights: weights["embed_out.weight"].neg_())
    assert [outcome(healthy), outcome(open_case(ruined, "EleutherAI/pythia-70m"))] == ["passed", "failed"]


def test_a_context_of_64_tokens_is_probed_within_its_limit(open_case, edited, llama):
    context = open_case(edited(llama, max_position_embeddings=64))
    assert {verdict.outcome for _, verdict in run_checks(context)} == {"passed"}
