"""Current architectures through the standard checks, in real workers."""

import re

import pytest

from enginegate.artifacts.miniatures import CONFIGS, VOCAB, miniature_config
from enginegate.errors import Unsupported
from enginegate.gates import probes
from enginegate.harness.checks import run_checks
from enginegate.harness.engine import EngineHandle
from enginegate.harness.reference import ReferenceHandle
from enginegate.modeling.synthetic import make_miniature

pytestmark = pytest.mark.integration
TOWER = CONFIGS["gemma3"]["vision_config"]
MIXED_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}
LLAMA4 = {"num_local_experts": 4, "num_experts_per_tok": 1, "intermediate_size_mlp": 256, "attention_chunk_size": 96}
DENSE_HYBRID = {key: value for key, value in CONFIGS["qwen3_next"].items() if not re.search("expert|moe|topk", key)}
OTHERS = {
    "gemma3_text": CONFIGS["gemma3"]["text_config"],
    "mistral3": {
        "text_config": CONFIGS["qwen3"] | {"model_type": "mistral", "sliding_window": None},
        "vision_config": TOWER | {"model_type": "pixtral", "head_dim": 64},
        "image_token_index": VOCAB,
        "tie_word_embeddings": False,
    },
    "llama4": {
        "text_config": CONFIGS["qwen3"] | LLAMA4,
        "vision_config": TOWER | {"vision_output_dim": 64, "projector_input_dim": 64, "projector_output_dim": 64},
    },
    "qwen3_5": {
        "text_config": DENSE_HYBRID | {"rope_parameters": MIXED_ROPE},
        "vision_config": {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 1},
    },
}
MINIATURES = (
    "qwen3",
    "qwen3_moe",
    "qwen3_next",
    "deepseek_v3",
    "deepseek_v32",
    "gpt_oss",
    "gemma3",
    "nemotron_h",
    "lfm2",
)


def spoil(weights):
    outputs = [name for name in weights if re.search(r"layers\.2\..*(o_proj|out_proj)\.weight$", name)]
    (name,) = outputs
    weights[name][::2] *= 0.9  # in Gemma 3, a norm would undo a change to every row


def judge(context):
    return ReferenceHandle(context).judge(EngineHandle(context).run(probes.ragged_batch()))


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=() if name == "qwen3_5" else pytest.mark.slow) for name in (*MINIATURES, *OTHERS)],
)
def test_a_model_passes_every_check_and_fails_with_one_matrix_spoiled(open_case, edited, tmp_path, family):
    folder = tmp_path / family
    make_miniature({"model_type": family, **OTHERS[family]} if family in OTHERS else miniature_config(family), folder)
    for _, verdict in run_checks(open_case(folder, beams=2, tier="smoke")):
        verdict.require()
    findings = judge(open_case(edited(folder, spoil), reference=folder, tier="smoke")).findings
    assert "fidelity" in {finding.gate for finding in findings if finding.outcome == "failed"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout", "words"),
    [("lfm2", {"tp": 2}, "transformers cannot split|leaves"), ("nemotron_h", {"pp": 2}, "pipeline stages")],
)
def test_a_layout_that_transformers_lacks_is_unsupported(open_case, family, layout, words):
    with pytest.raises(Unsupported, match=words):
        judge(open_case(family, **layout))
