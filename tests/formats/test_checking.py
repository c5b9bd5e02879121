"""`check` on a miniature in each format, when it is healthy and when one scale is wrong."""

import pytest
import torch

from enginegate.backends.torch.spec import TORCH
from enginegate.harness.checks import CHECKS, run_checks
from enginegate.harness.context import CaseContext
from enginegate.harness.engine import EngineHandle
from enginegate.harness.reference import ReferenceHandle
from enginegate.run.options import CheckOptions
from enginegate.run.qualify.case import make_case

from .writers import VARIANTS

pytestmark = pytest.mark.integration
ONE_FOR_EACH_READER = ("block_fp8", "compressed_w4a16", "mxfp4", "awq", "gptq", "modelopt_fused_fp8")
EVERY_VARIANT = [
    pytest.param(name, marks=[] if name in ONE_FOR_EACH_READER else [pytest.mark.slow]) for name in VARIANTS
]
SCALES = ("weight_scale", "weight_scale_inv", "scales")


def double_one_scale(tensors):
    """Of the second layer's down_proj, or of that of each of its experts."""
    names = [name for name in tensors if ".1.mlp." in name and "down_proj" in name and name.endswith(SCALES)]
    assert names
    for name in names:
        scale = tensors[name]
        if f"{name}_2" in tensors:  # NVFP4's own scales have no room to grow
            tensors[f"{name}_2"] *= 2
        elif scale.dtype == torch.float8_e4m3fn:
            tensors[name.replace("weight_scale", "weight_global_scale")] /= 2
        elif scale.dtype == torch.uint8:
            scale += 1
        else:
            tensors[name] = (scale.float() * 2).to(scale.dtype)


@pytest.fixture
def checking(session):
    def checking(model, reference=None, **options):
        given = CheckOptions(model=str(model), reference=reference and str(reference), tier="smoke", **options)
        return CaseContext(session, make_case(given, TORCH))

    return checking


def verdict_of(name, context):
    (check,) = [check for check in CHECKS if check.name == name]
    assert check.applies(context.case)
    return check.judge(EngineHandle(context), ReferenceHandle(context))


@pytest.mark.parametrize("variant", EVERY_VARIANT)
def test_a_healthy_checkpoint_passes_and_a_wrong_scale_fails(written, checking, edited, variant):
    folder, original = written(variant)
    spoiled = edited(folder, double_one_scale)
    for name, context in [("ragged_batch", checking(folder)), ("exported_scales", checking(folder, original))]:
        verdict = verdict_of(name, context)
        assert verdict.outcome == "passed", verdict.findings
    (finding,) = verdict_of("exported_scales", checking(spoiled, original)).findings
    assert finding.outcome == "failed" and "layers.1.mlp" in finding.summary, finding


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_healthy_checkpoint_passes_every_check(written, checking, variant):
    """Without an original, `check` runs a part of these, against the same reference."""
    verdicts = dict(run_checks(checking(*written(variant))))
    assert {"exported_scales", "quantization_quality", "ragged_batch"} <= verdicts.keys()
    assert {name: one.findings for name, one in verdicts.items() if one.outcome != "passed"} == {}
