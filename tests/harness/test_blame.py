"""What is the engine's fault, and what may be tried again."""

import json
import os
import signal

import pytest

from enginegate import runtime
from enginegate.artifacts.model_files import adapter_config
from enginegate.backends.torch.spec import TORCH
from enginegate.errors import CheckFailed, EngineOutOfMemory, GpuFull, InputError, Unsupported
from enginegate.gates import probes
from enginegate.harness.engine import EngineHandle
from enginegate.harness.reference import ReferenceHandle
from enginegate.launch.blame import OurLimit, is_ours
from enginegate.launch.worker import Limits, WorkerLost, WorkerOutOfMemory
from enginegate.plan.machine import Gpu, Machine
from enginegate.plan.placement import Placement


@pytest.mark.integration
def test_a_reference_that_dies_is_asked_again_and_says_so(open_case, session, monkeypatch):
    monkeypatch.setattr(session, "limits", Limits(retries=1))
    monkeypatch.setattr(session.pool.incidents, "retried", [])
    context = open_case("llama")
    tokens = context.encode(["a sentence"])
    os.kill(context.workers.reference().pids[0], signal.SIGKILL)
    assert context.encode(["a sentence"]) == tokens
    assert [error.partition(".")[0] for error in session.pool.incidents.retried] == [
        "the reference failed: rank 0 of 1 died"
    ]


@pytest.mark.parametrize(
    ("occupied", "error", "kind"),
    [
        ({}, WorkerOutOfMemory("CUDA out of memory"), EngineOutOfMemory),
        ({"GPU-a": 70}, WorkerOutOfMemory("CUDA out of memory"), GpuFull),
        ({"GPU-a": 70}, WorkerLost("died"), CheckFailed),
    ],
)
def test_memory_that_others_held_is_not_the_engines_fault(open_case, session, monkeypatch, occupied, error, kind):
    monkeypatch.setattr(session, "occupied_gb", occupied)
    context = open_case("llama")
    context.placement = Placement((Gpu("GPU-a", "H100", 80, 90),))
    assert type(context.blame("the engine failed", error)) is kind


def raised_through(*modules):
    """An error whose traceback passes through functions of these modules, the outermost first."""
    function = lambda: 1 / 0  # noqa: E731
    for module in reversed(modules):
        function = eval("lambda: inner()", {"__name__": module, "inner": function})
    try:
        function()
    except ZeroDivisionError as error:
        error.__traceback__ = error.__traceback__.tb_next
        return error


@pytest.mark.parametrize(
    ("modules", "ours"),
    [
        (["enginegate.backends.torch.engine", "concurrent.futures", "peft.tuners", "einops"], True),
        (["enginegate.backends.trtllm.llm", "tensorrt_llm.llmapi", "torch.nn"], False),
        (["enginegate.backends.engine_worker", "parrot", "numpy"], False),
        (["enginegate.backends.engine_worker", "torch.utils._contextlib", "parrot"], False),
    ],
)
def test_an_exception_belongs_to_what_our_code_called(modules, ours):
    assert is_ours(raised_through(*modules)) == ours


def with_config(adapter, **changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return adapter


@pytest.fixture
def adapter(open_case, edited):
    """Makes a copy of a healthy adapter, with its tensors changed by a function."""
    return lambda tensors=None: edited(open_case("llama", lora=1).artifacts.adapters[0].path, tensors)


@pytest.mark.parametrize(
    "changes",
    [
        *({"init_lora_weights": start} for start in ("pissa", "pissa_niter_4", "olora", "corda", "loftq", "next_year")),
        {"layer_replication": [[0, 2], [1, 4]]},
    ],
)
def test_an_adapter_that_would_rewrite_the_base_is_refused_before_any_work(cli, llama, adapter, changes):
    done = cli("check", llama, "--lora", with_config(adapter(), **changes))
    assert (done.returncode, "changes the base model's own weights" in done.stderr) == (2, True), done.stderr


def test_an_adapter_that_trains_biases_is_refused_only_if_the_model_has_some(adapter):
    import torch

    assert adapter_config(with_config(adapter(), bias="lora_only"))
    bias = {"base_model.model.model.layers.0.self_attn.q_proj.base_layer.bias": torch.ones(4)}
    with pytest.raises(InputError, match="changes the base model's own weights"):
        adapter_config(with_config(adapter(lambda tensors: tensors.update(bias)), bias="lora_only"))


@pytest.mark.integration
def test_an_adapter_that_holds_other_base_weights_is_refused_as_it_loads(open_case, llama, adapter):
    from safetensors.torch import load_file

    embedding = load_file(llama / "model.safetensors")["model.embed_tokens.weight"]
    folder = adapter(lambda tensors: tensors.update({"base_model.model.model.embed_tokens.weight": 2 * embedding}))
    context = open_case("llama", adapters=(str(folder),))
    with pytest.raises(InputError, match="changes the base model's own weights"):
        EngineHandle(context).run(probes.mixed_adapters(context.artifacts.adapters))


@pytest.mark.integration
def test_what_peft_cannot_do_is_our_limit_and_costs_one_check(open_case, llama, adapter):
    from safetensors.torch import load_file

    norm = load_file(llama / "model.safetensors")["model.norm.weight"]
    folder = adapter(lambda tensors: tensors.update({"base_model.model.model.norm.weight": norm}))
    context = open_case("llama", adapters=(str(with_config(folder, modules_to_save=["model.norm"])),))
    with pytest.raises(OurLimit, match=r"a limit of enginegate.*TypeError"):
        EngineHandle(context).run(probes.mixed_adapters(context.artifacts.adapters))
    context.begin_check()
    assert ReferenceHandle(context).judge(EngineHandle(context).run(probes.rare_tokens())).outcome == "passed"


@pytest.mark.parametrize("flags", [(), ("--quant", "fp8")])
def test_a_format_that_we_would_misread_is_refused(cli, llama, edited, flags):
    copy = edited(llama, quantization_config={"quant_method": "bitsandbytes"})
    done = cli("check", copy, "--reference", llama, *flags)
    assert (done.returncode, "bitsandbytes" in done.stderr) == (2, True), done.stderr


def test_a_suites_model_in_such_a_format_is_refused_too(open_case, llama, edited):
    with pytest.raises(InputError, match="hqq"):
        open_case(edited(llama, quantization_config={"quant_method": "hqq"})).artifacts.resolve_models()


def test_quantized_tensors_that_no_format_accounts_for_are_our_limit(llama, edited):
    import torch

    from enginegate.modeling.weights import open_checkpoint

    scale = {"model.layers.0.mlp.experts.gate_up_proj_weight_scale": torch.ones(())}
    with pytest.raises(OurLimit, match="gate_up_proj_weight_scale"):
        open_checkpoint(edited(llama, lambda tensors: tensors.update(scale)))


def test_what_gloo_cannot_do_on_a_shared_gpu_is_skipped(open_case):
    machine = Machine((Gpu("GPU-a", "H100", 80, 90),))
    context = open_case("llama", tp=2)
    context.placement = TORCH.place(context.case, machine, share_gpu=True)
    with pytest.raises(Unsupported, match="gloo"):
        runtime.embedding_splits(EngineHandle(context))
    assert "gloo" in TORCH.place(open_case("llama", tp=2, embedding="hidden").case, machine, share_gpu=True).skip
