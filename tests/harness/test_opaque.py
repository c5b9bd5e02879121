"""Quantized engines that come with no export for the reference to simulate."""

import pytest

from enginegate.errors import Unsupported
from enginegate.gates import probes
from enginegate.harness.engine import EngineHandle
from enginegate.harness.reference import ReferenceHandle

pytestmark = pytest.mark.integration


@pytest.fixture
def opaque(open_case, monkeypatch):
    """Judges a real export that the controller takes for a compiled engine, as if it were of the `claimed` recipe."""
    monkeypatch.setattr("enginegate.harness.artifacts.is_quantized_checkpoint", lambda _: False)

    def opaque(built, claimed=None):
        folder = EngineHandle(open_case("llama", **built)).folder
        context = open_case("llama", engine=str(folder), **claimed or built)
        run, reference = EngineHandle(context).run(probes.ragged_batch()), ReferenceHandle(context)
        return reference, run, reference.judge(run).findings[0]

    return opaque


def test_a_healthy_one_passes_and_says_what_could_not_be_told(opaque):
    reference, run, fidelity = opaque({"quant": "fp8", "kv_cache": "fp8"})
    assert fidelity.outcome == "passed"
    assert "Execution could not be told from quality" in fidelity.summary
    assert [(finding.gate, finding.outcome) for finding in reference.judge_quality(run).findings] == [
        ("quality", "passed")
    ]
    with pytest.raises(Unsupported, match="no quantized checkpoint"):
        reference.judge_scales()


def test_one_that_is_coarser_than_its_recipe_fails(opaque):
    *_, fidelity = opaque({"quant": "fp8", "kv_cache": "fp8"}, claimed={"quant": "int8_wo"})
    assert (fidelity.gate, fidelity.outcome) == ("fidelity", "failed")
