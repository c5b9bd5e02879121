"""Runtime behaviour does not depend on the weights, so a miniature in float32 stands for every model."""

import pytest

from enginegate import runtime


def layouts(*wanted, smoke=True, model="mini-llama"):
    """Selects cases by (tp, pp, ep)."""

    def where(case):
        settings = case.settings
        plain = case.model_name == model and settings.dtype == "float32" and settings.beams == 1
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


@layouts(EP2, model="mini-mixtral")
def test_expert_layout_is_saved(engine):
    runtime.load_paths(engine).require()


@layouts(TP2, smoke=False)
@pytest.mark.parametrize("check", ["worker_error", "shutdown"])
def test_ending(engine, check):
    """Each of these costs a new worker."""
    getattr(runtime, check)(engine).require()
