"""`check` and suites on checkpoints that ship quantized."""

import json
import shutil

import pytest

from enginegate.artifacts.miniatures import miniature_config
from enginegate.backends import choose_backend
from enginegate.errors import InputError
from enginegate.harness.checks import CHECKS
from enginegate.harness.context import CaseContext
from enginegate.plan.shape import Shape
from enginegate.run.options import CheckOptions
from enginegate.run.qualify.case import explain, make_case, plan_of
from enginegate.run.reconcile import beyond_the_checks

SERVER = {"url": "http://127.0.0.1:1"}
"""Making a case asks no server."""


@pytest.fixture(scope="module")
def shipped(open_case, tmp_path_factory):
    context = open_case("llama", quant="int8_wo")
    folder = tmp_path_factory.mktemp("shipped") / "int8"
    return shutil.copytree(context.artifacts.engine(context.case.settings), folder)


def case_of(model, backend="torch", **options):
    return make_case(CheckOptions(model=str(model), **options), choose_backend(backend))


def checks_of(case):
    return {check.name for check in CHECKS if check.applies(case)}


@pytest.mark.parametrize(("backend", "options"), [("torch", {}), ("openai", SERVER)])
def test_quality_and_scales_are_judged_only_with_an_original(shipped, llama, backend, options):
    alone = case_of(shipped, backend, **options)
    assert (alone.settings.quant, alone.reference, alone.engine) == ("int8_wo", None, str(shipped))
    (gap,) = beyond_the_checks(plan_of(alone), "--reference")
    assert "the quality and the scales of int8" in gap
    paired = case_of(shipped, backend, reference=str(llama), **options)
    assert checks_of(paired) - checks_of(alone) >= {"exported_scales", "quantization_quality"}
    assert beyond_the_checks(plan_of(paired), "--reference") == []


def test_a_checkpoint_is_not_its_own_original(shipped):
    case = case_of(shipped, reference=f"{shipped}/")
    assert not case.has_original
    assert "conversion" not in checks_of(case)


def test_with_no_original_another_checkpoint_as_the_engine_is_held_to_the_model(session, shipped, llama, edited):
    engine = edited(shipped)
    for reference, export in ((None, shipped), (str(llama), engine)):
        case = case_of(shipped, engine=engine, reference=reference)
        assert CaseContext(session, case).artifacts.export(case.settings) == export


def test_flags_that_agree_or_belong_to_the_engine_are_accepted(shipped):
    settings = case_of(shipped, quant="int8_wo", kv_cache="fp8").settings
    assert (settings.quant, settings.kv_cache) == ("int8_wo", "fp8")


def test_what_would_need_another_checkpoint_is_refused(cli, shipped, llama, edited):
    cache_only = edited(llama)
    declared = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (cache_only / "hf_quant_config.json").write_text(json.dumps(declared))
    for arguments, message in [
        ([cache_only, "--engine", shipped], "quantizes only its KV cache"),
        ([shipped, "--quant", "fp8"], f"--quant fp8 contradicts {shipped}, which ships in int8_wo"),
        ([shipped, "--quant", "none"], "--quant none contradicts"),
        ([shipped, "--quant", "fp8", "--backend", "openai", "--url", SERVER["url"], "--reference", llama], "ships in"),
        ([shipped, "--reference", edited(shipped)], "is quantized. Name the model"),
        ([shipped, "--quality-budget", "0.1"], "Name it with --reference"),
        ([shipped, "--engine", llama], "has no quantization"),
        ([llama, "--quant", "mxfp4"], "does not make mxfp4 checkpoints"),
    ]:
        done = cli("check", *arguments)
        assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_a_served_foreign_checkpoint_may_still_be_described_by_the_nearest_recipe(llama, edited):
    gptq = edited(llama, quantization_config={"quant_method": "gptq", "bits": 8, "group_size": 128, "sym": True})
    described = {"reference": str(llama), **SERVER}
    assert case_of(gptq, "openai", quant="fp8", **described).settings.quant == "int8_wo"
    with pytest.raises(InputError, match=r"--quant int4_awq contradicts .* ships in int8_wo"):
        case_of(gptq, "openai", quant="int4_awq", **described)
    for quant, reference in (("fp8_wo", llama), ("fp8", gptq), ("fp8", f"{gptq}/")):
        with pytest.raises(InputError, match=f"--quant {quant} contradicts"):
            case_of(gptq, "openai", quant=quant, reference=str(reference), **SERVER)


def test_a_recording_of_a_server_needs_none_of_the_checkpoints_weights(shipped, edited):
    bare = edited(shipped)
    (bare / "model.safetensors").unlink()
    options = CheckOptions(model=str(bare), **SERVER)
    assert make_case(options, choose_backend("openai"), recording=True).settings.quant == "int8_wo"
    with pytest.raises(InputError, match="holds no weights"):
        make_case(options, choose_backend("openai"))


def test_the_report_says_that_images_were_not_tested(cli, suites):
    config = {"model_type": "llava", "text_config": miniature_config("llama")}
    shape = Shape.from_config(config | {"vision_config": {"model_type": "clip_vision_model"}})
    models = json.dumps({"models": {"seer": {"miniature": "llama", "shape": shape.model_dump()}}})
    folder = suites("smoke: [{model: seer}]", "def test_it(case): assert case", models)
    gap = "left out: images and other inputs that are not text, which seer can take"
    assert gap in cli("run", "--suites", folder).stdout
    cli("run", "--suites", folder, "--record", "run.zip")
    assert gap in cli("judge", "run.zip", "--suites", folder).stdout


def test_a_written_shape_cannot_pass_a_checkpoint_off_as_unquantized(cli, suites, shipped):
    shape = Shape.from_config(miniature_config("llama")).model_dump()
    models = json.dumps({"models": {"tiny": {"source": str(shipped), "shape": shape}}})
    done = cli("run", "--suites", suites("smoke: [{model: tiny}]", "def test_it(engine): engine.ranks()", models))
    assert (done.returncode, "has quant: int8_wo and kv_cache: none" in done.stdout) == (2, True), done.stdout


def test_the_torch_backend_says_that_it_shares_its_reader(shipped, llama):
    for reference, said in ((None, True), (str(llama), False)):
        options = CheckOptions(model=str(shipped), reference=reference)
        plan = plan_of(make_case(options, choose_backend("torch")))
        explain(plan, options, choose_backend("torch"))
        assert any("shares its reader" in phrase for phrase in plan.passed_over) == said


def test_a_suite_needs_an_original_for_a_budget_and_refuses_a_quantized_one(cli, suites, shipped, edited):
    cases = "smoke: [{model: tiny, quant: int8_wo}]\n"
    for suite, reference, message in [
        (cases + "quality_budget: 0.1", None, "the quality_budget of the demo suite needs"),
        (cases, edited(shipped), "is quantized. Name the model"),
    ]:
        model = {"source": str(shipped)} | ({"reference": str(reference)} if reference else {})
        done = cli("plan", "--suites", suites(suite, models=json.dumps({"models": {"tiny": model}})))
        assert (done.returncode, message in done.stderr) == (2, True), done.stderr


@pytest.mark.integration
def test_a_checkpoint_passes_with_no_original_and_the_report_says_what_is_missing(command, shipped):
    done = command("check", shipped, "--tier", "smoke", "-k", "ragged or quality or scales")
    assert (done.returncode, len(done.summary["cases"])) == (0, 1), done.stdout
    assert "left out: the quality and the scales of int8" in done.stdout
