"""Large and quantized models: what `plan` and `init` make of them on each machine."""

import json
from pathlib import Path

import pytest
import yaml

from enginegate.plan.placement import judges_gb
from enginegate.plan.settings import Settings
from enginegate.plan.shape import Shape

PUBLISHED = yaml.safe_load(Path(__file__).with_name("published.yaml").read_text())
SMALL = "family: llama, layers: 2, heads: 4, kv_heads: 2, hidden: 512, intermediate: 512, vocab: 256"
DEEPSEEK = "deepseek-v3.1"


@pytest.fixture
def published(tmp_path):
    """A folder that holds only a published model's config.json."""

    def published(name, **changes):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(PUBLISHED[name] | {"dtype": "bfloat16"} | changes))
        return folder

    return published


@pytest.fixture
def plan(cli):
    def plan(folder, *flags):
        done = cli("plan", "--json", "--suites", folder, *flags)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout), done.stderr

    return plan


@pytest.fixture
def init(cli):
    return lambda model, *flags: cli("init", "new", "--model", model, "--from", "git+https://git.example/e@1", *flags)


def layouts(rows):
    """The TP and EP of the cases that would run, apart from a miniature's."""
    running = [row for row in rows if row["device"] and row["model"] != "cpu-miniature"]
    return {(row["settings"]["tp"], row["settings"]["ep"]) for row in running}


@pytest.mark.parametrize(
    ("name", "machine", "chosen"),
    [
        (DEEPSEEK, "8xH200", {(8, 8)}),
        (DEEPSEEK, "4xB200", {(4, 4)}),
        (DEEPSEEK, "8xH100", set()),
        (DEEPSEEK, "1xH100", set()),
        ("qwen3-30b-a3b", "1xH100", {(1, 1)}),
        ("qwen3-30b-a3b", "8xH100", {(2, 2)}),
        ("llama-3.3-70b", "2xH100", {(2, 1)}),
        ("llama-3.3-70b", "8xH100", {(4, 1)}),
    ],
)
def test_auto_chooses_a_layout_that_fits(plan, suites, published, name, machine, chosen):
    models = f"models: {{big: {{source: {published(name)}}}}}"
    folder = suites("smoke: [{model: big, dtype: bfloat16, tp: auto, ep: auto}]", models=models)
    rows, _ = plan(folder, "--machine", machine, "--line", "1.3")
    assert layouts(rows) == chosen
    assert rows[0]["id"].endswith("-ep_auto-tp_auto")


@pytest.mark.parametrize(
    ("machine", "backend", "case", "reason"),
    [
        ("1xH100", "torch", "", "or later, for 671.0B weights in bfloat16"),
        ("8xH100", "trtllm", ", tp: 8, runtime: pytorch", "needs 8 GPUs of 182.5 GB"),
        ("1xH100", "torch", ", pp: 8", "on the CPU, 671.0B weights in bfloat16 need 1445 GB"),
        ("8xB200", "trtllm", ", tp: 8, runtime: pytorch", None),
    ],
)
def test_a_case_is_skipped_where_its_weights_cannot_fit(plan, suites, published, machine, backend, case, reason):
    models = f"models: {{big: {{source: {published(DEEPSEEK, quantization_config=None)}}}}}"
    folder = suites(f"smoke: [{{model: big, dtype: bfloat16{case}}}]", models=models)
    (row,), _ = plan(folder, "--machine", machine, "--backend", backend)
    assert reason in row["skip"] if reason else row["skip"] is None


def test_a_described_machine_takes_no_case_that_the_real_one_would_skip(plan, suites, published):
    """DeepSeek's FP8 weights fit the 80 GiB that an H100 is named for, but not what its driver reports."""
    models = f"models: {{big: {{source: {published(DEEPSEEK)}}}}}"
    folder = suites("smoke: [{model: big, dtype: bfloat16, tp: 8, runtime: pytorch}]", models=models)
    for machine, device in (("8xH100", None), ("8xH200", "cuda")):
        (row,), _ = plan(folder, "--machine", machine, "--backend", "trtllm")
        assert row["device"] == device


def test_a_size_that_is_only_estimated_skips_nothing_that_fits(plan, suites):
    """From these dimensions of Qwen3-30B-A3B, the estimate is 233B."""
    shape = "family: qwen3_moe, layers: 48, heads: 32, kv_heads: 4, hidden: 2048, intermediate: 6144, vocab: 151936"
    models = f"models: {{old: {{source: org/old, shape: {{{shape}, experts: 128}}}}}}"
    (row,), _ = plan(suites("smoke: [{model: old, dtype: bfloat16}]", models=models), "--machine", "1xH100")
    assert row["device"] == "cuda"


def test_a_served_model_need_not_fit_this_machine(plan, suites, published):
    suite = "server: {url: 'http://127.0.0.1:8000'}\nsmoke: [{model: big, dtype: bfloat16}]"
    folder = suites(suite, models=f"models: {{big: {{source: {published(DEEPSEEK)}}}}}")
    (row,), _ = plan(folder, "--machine", "1xA100", "--backend", "openai")
    assert (row["id"], row["device"]) == ("demo-big-bfloat16-fp8", "cuda")


def test_a_large_models_judges_hold_two_layers():
    shape = Shape.from_config(PUBLISHED["llama-3.3-70b"])
    assert 6 < judges_gb(shape, Settings(dtype="bfloat16")) < 9


def test_a_case_takes_its_checkpoints_formats_and_never_others(plan, suites):
    models = f"""
        models:
          plain: {{source: org/plain, shape: {{{SMALL}}}}}
          fp8: {{source: org/fp8, shape: {{{SMALL}, quant: fp8}}}}
          both: {{source: org/both, shape: {{{SMALL}, quant: nvfp4, kv_cache: nvfp4}}}}
    """
    axes = "dtype: bfloat16, quant: [none, fp8, mxfp4], kv_cache: [none, fp8, nvfp4]"
    folder = suites(f"matrices: [{{models: [plain, fp8, both], axes: {{{axes}}}}}]", models=models)
    rows, notes = plan(folder, "--tier", "nightly", "--line", "1.3")
    assert {row["id"].removeprefix("demo-") for row in rows} == {
        *("plain-bfloat16", "plain-bfloat16-fp8", "plain-bfloat16-kv_cache_fp8", "plain-bfloat16-fp8-kv_cache_fp8"),
        *("fp8-bfloat16-fp8", "fp8-bfloat16-fp8-kv_cache_fp8", "both-bfloat16-nvfp4-kv_cache_nvfp4"),
    }
    assert "demo-fp8-bfloat16-mxfp4: the checkpoint is already quantized, with fp8 weights" in notes


@pytest.mark.parametrize(
    ("formats", "line", "runtime", "reason"),
    [
        ("quant: fp8, quant_method: fp8", "1.3", "auto", None),
        ("quant: fp8, quant_method: fp8", "1.2", "pytorch", None),
        ("quant: fp8, quant_method: fp8", "1.2", "auto", "Set `runtime: pytorch`"),
        ("quant: fp8, quant_method: modelopt", "1.2", "auto", None),
        ("quant: int4_awq, quant_method: modelopt", "1.3", "auto", None),
        ("quant: int4_awq, quant_method: gptq", "1.3", "auto", "does not load gptq checkpoints"),
        ("quant: int4_awq, quant_method: compressed-tensors", "1.3", "auto", "compressed-tensors checkpoints in int4"),
        ("quant: gguf", "1.3", "auto", "does not load gguf"),
        ("kv_cache: fp8", "1.3", "auto", "only the KV cache"),
    ],
)
def test_trtllm_is_given_a_quantized_checkpoint_as_it_is(plan, suites, formats, line, runtime, reason):
    models = f"models: {{shipped: {{source: org/shipped, shape: {{{SMALL}, {formats}}}}}}}"
    folder = suites(f"smoke: [{{model: shipped, dtype: bfloat16, runtime: {runtime}}}]", models=models)
    rows, notes = plan(folder, "--line", line, "--machine", "1xH100", "--commands")
    if reason:
        assert (rows, reason in notes) == ([], True), notes
        return
    launch, load = rows[0]["commands"]
    assert launch.startswith("mpirun") and "LLM(model='org/shipped'" in load


def test_init_splits_a_671b_model_and_gives_it_a_runner(init, plan, published):
    done = init(published(DEEPSEEK))
    assert "671.0B weights, which take at least 671 GB in fp8. Its smoke cases fit 8xH200" in done.stdout, done.stderr
    assert "no single_gpu suite" in done.stdout and "no fp8 suite" in done.stdout
    assert yaml.safe_load(Path("new/suites/ci.yaml").read_text())["gpus"][-1]["machine"] == "8xH200"
    for backend in ("torch", "trtllm"):
        rows, _ = plan("new/suites", "--machine", "1xH100", "--backend", backend, "--tier", "nightly")
        assert rows and not layouts(rows)
    assert layouts(plan("new/suites", "--machine", "8xH200", "--backend", "trtllm")[0]) == {(8, 8)}


def test_init_writes_tp_8_and_ep_for_a_model_that_fits_one_gpu(init, plan, published):
    assert init(published("qwen3-30b-a3b"), "--backend", "trtllm", "--ci", "none").returncode == 0
    rows, notes = plan("new/suites", "--machine", "8xH100", "--backend", "trtllm", "--tier", "pr")
    assert {(1, 1), (8, 1), (8, 8)} <= layouts(rows)
    assert "; 0 left out" in notes


def test_init_writes_only_what_fits_a_given_machine(init, plan, published):
    done = init(published(DEEPSEEK), "--backend", "trtllm", "--machine", "1xH100")
    assert (done.returncode, Path("new").exists(), "1xH100 has 1" in done.stderr) == (2, False, True), done.stderr
    assert init(published("llama-3.3-70b"), "--backend", "trtllm", "--machine", "2xH200").returncode == 0
    rows, _ = plan("new/suites", "--machine", "2xH200", "--backend", "trtllm", "--tier", "nightly")
    assert all(row["device"] for row in rows) and (2, 1) in layouts(rows)
    assert [gpu["machine"] for gpu in yaml.safe_load(Path("new/suites/ci.yaml").read_text())["gpus"]] == ["2xH200"]


def test_init_chooses_the_line_that_takes_the_model(init, published):
    assert "TensorRT-LLM 1.3" in init(published("nemotron-3-nano-30b-a3b"), "--backend", "trtllm").stdout
    assert {gpu["line"] for gpu in yaml.safe_load(Path("new/suites/ci.yaml").read_text())["gpus"]} == {"1.3"}
