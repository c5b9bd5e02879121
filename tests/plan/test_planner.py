import itertools
import json
import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from enginegate.plan.planner import cover_pairs

MATRIX = """
    smoke: [{model: tiny}]
    matrices:
      - models: [tiny, moe]
        axes: {dtype: [fp16, bf16, float32], beams: [1, 2, 4], attention: [fused, eager], tp: [1, 2]}
        exclude: [{model: moe, beams: [2, 4], dtype: float32}]
    rules:
      - {when: {dtype: bfloat16}, set: {attention: fused}}
"""


@pytest.fixture
def planned(cli, suites):
    def planned(suite, *arguments, **files):
        done = cli("plan", "--json", "--suites", suites(suite, **files), *arguments)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout), done.stderr

    return planned


def pairs(rows):
    return {pair for row in rows for pair in itertools.combinations(enumerate(row), 2)}


def test_nightly_is_the_product_less_exclusions_and_folded_cases(planned):
    cases, _ = planned(MATRIX, "--tier", "nightly")
    ids = [case["id"] for case in cases]
    assert len(set(ids)) == len(ids) == 72 - 8 - 12
    assert "demo-moe-float16-tp2-attention_eager-beams4" in ids
    assert not [name for name in ids if "bfloat16" in name and "eager" in name]
    assert all(re.fullmatch(r"[\w.-]+", name) for name in ids)


def test_tiers_nest_and_pr_covers_every_legal_pair(planned):
    smoke, pr, nightly = (planned(MATRIX, "--tier", tier)[0] for tier in ("smoke", "pr", "nightly"))

    def rows(cases):
        return [(case["model"], *case["settings"].values()) for case in cases]

    assert set(rows(smoke)) < set(rows(pr)) < set(rows(nightly))
    assert pairs(rows(pr)) == pairs(rows(nightly))
    assert len(pr) <= 13


@given(st.lists(st.tuples(*[st.integers(0, 3)] * 4), unique=True, max_size=60))
def test_any_rows_keep_their_pairs(rows):
    assert pairs(rows[index] for index in cover_pairs(rows)) == pairs(rows)


def test_an_impossible_layout_is_named_at_planning_time(planned):
    nine_heads = """
        models:
          nine:
            source: org/never-fetched
            shape: {family: llama, layers: 30, heads: 9, kv_heads: 3, hidden: 576, intermediate: 1536, vocab: 100}
    """
    cases, notes = planned("matrices: [{models: nine, axes: {tp: [2, 3]}}]", "--tier", "pr", models=nine_heads)
    assert [case["id"] for case in cases] == ["demo-nine-float32-tp3"]
    assert "demo-nine-float32-tp2: TP 2 does not divide 9 attention heads" in notes


def test_the_planner_says_what_the_backend_cannot_do(planned):
    cases, notes = planned("smoke: [{model: tiny, quant: nvfp4}]")
    assert cases == []
    assert "no nvfp4 kernels" in notes


def test_unmet_needs_keep_the_case_and_say_why(planned):
    suite = "smoke: [{model: tiny, beams: 2}]\nrules: [{when: {beams: 2}, needs: {gpus: 2, gpu_memory_gb: 40}}]"
    (case,), _ = planned(suite)
    assert case["skip"] == "needs 2 GPUs of 40 GB; this machine has none"


def test_planning_imports_neither_torch_nor_mpi(tmp_path):
    script = """if True:
        import sys
        from enginegate.cli import main
        assert main(["plan", "--tier", "pr"]) == 0
        import enginegate.cli.run, enginegate.cli.check
        print(sorted({"torch", "mpi4py", "transformers", "modelopt", "peft"} & set(sys.modules)))
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "multi_gpu-smollm2-135m-float32-pp2" in done.stdout
    assert done.stdout.endswith("[]\n")


def test_each_shipped_suite_has_a_pretrained_model_in_its_smoke_tier(cli):
    cases = json.loads(cli("plan", "--json").stdout)
    real = {case["suite"] for case in cases if not case["model"].startswith("mini-")}
    assert real == {"single_gpu", "multi_gpu", "fp8", "quantization", "lora"}


def test_the_phi_matrix_needs_at_most_24_cases_for_every_legal_pair(cli):
    def rows(tier):
        cases = json.loads(cli("plan", "single_gpu", "--json", "--backend", "trtllm", "--tier", tier).stdout)
        return [(case["model"], *case["settings"].values()) for case in cases if case["model"].startswith("phi")]

    pr, nightly = rows("pr"), rows("nightly")
    assert len(pr) <= 24 and len(nightly) == 432 - 180
    assert pairs(pr) == pairs(nightly)
