"""Runtime behaviour does not depend on the weights, so one plain case of each layout stands for the rest."""

import pytest

from enginegate import runtime

DENSE = {(name, "float16") for name in ("tinyllama", "llama-7b", "llama-2-7b", "llama-2-13b")} | {
    ("mini-llama", "float32")
}
ROUTED = {("mixtral-8x7b", "bfloat16"), ("mini-mixtral", "float32")}


def layouts(*wanted, smoke=True, models=DENSE):
    """Selects cases by (tp, pp, ep)."""

    def where(case):
        settings = case.settings
        plain = (case.model_name, settings.dtype) in models and settings.beams == 1
        return plain and (settings.tp, settings.pp, settings.ep) in wanted and (smoke or case.tier != "smoke")

    return pytest.mark.cases(where=where)


TP2, PP2, TP2_PP2, EP2 = (2, 1, 1), (1, 2, 1), (2, 2, 1), (2, 1, 2)


@layouts(TP2, PP2, TP2_PP2)
def test_async_and_streaming(engine):
    runtime.async_and_streaming(engine).require()


@layouts(TP2, TP2_PP2)
@pytest.mark.parametrize("check", ["logits_processor", "guided_decoding"])
def test_steering(engine, check):
    getattr(runtime, check)(engine).require()


@layouts(TP2)
@pytest.mark.parametrize(
    "check",
    [
        "logits",
        "iteration_statistics",
        "no_leaks",
        "bad_request",
        "background_error",
        "outer_launch",
        "automatic_tp",
        "load_paths",
        "embedding_splits",
        "one_adapter",
        "several_adapters",
        "more_adapters_than_slots",
        "prompt_tuning",
    ],
)
def test_serving(engine, check):
    getattr(runtime, check)(engine).require()


@layouts(EP2, models=ROUTED)
def test_expert_layout_is_saved(engine):
    runtime.load_paths(engine).require()


@layouts(TP2, smoke=False)
@pytest.mark.parametrize("check", ["worker_error", "shutdown"])
def test_ending(engine, check):
    """Each of these costs a new worker."""
    getattr(runtime, check)(engine).require()
