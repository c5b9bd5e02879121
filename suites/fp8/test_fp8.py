import pytest

from enginegate import checks
from enginegate.contract import Request

test_conversion = checks.standard("conversion", optional=True)
test_exported_scales_are_sound = checks.standard("exported_scales")
test_engine_computes_what_the_checkpoint_says = checks.standard("ragged_batch")
test_recipe_is_no_worse_than_plain_rounding = checks.standard("quantization_quality")


@pytest.fixture
def live_tensors(engine):
    engine.able_to("live tensors")


@pytest.mark.in_worker
@pytest.mark.usefixtures("live_tensors")
@pytest.mark.cases(where=lambda case: case.settings.quant == "fp8")
def test_fp8_kernels_run_or_are_labelled_emulated(engine):
    """The profiler is a witness that does not depend on the engine's own count."""
    from torch.profiler import ProfilerActivity, profile

    request = Request(tuple(range(10, 50)), max_tokens=2)
    if engine.report().device == "CPU":
        engine.generate([request])
        assert "FP8 arithmetic" in engine.report().emulated
        return
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        engine.generate([request])
    # cuBLAS and CUTLASS name a kernel after its operands: e4m3, or q in the nvjet family.
    kernels = {event.name for event in trace.events()}
    products = {name for name in kernels if "nvjet" in name or "gemm" in name}
    fp8 = sorted(name for name in products if "e4m3" in name or "_qq" in name)
    print("FP8 kernels:", *fp8, sep="\n  ")
    assert fp8, f"no FP8 kernel among {sorted(products)}"
    assert not engine.report().emulated


test_trigger = checks.triggers(where=lambda case: case.tier != "smoke")
test_error_has_no_direction = checks.standard("direction", where=lambda case: case.tier != "smoke")
test_task_accuracy = checks.standard("task_accuracy")
test_own_prompts = checks.standard("user_prompts")
test_weights_only_twin_matches_closely = checks.standard("weights_only_twin")
test_model_matches_reference_before_quantization = checks.standard("unquantized_source", optional=True)
