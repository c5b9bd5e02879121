import inspect

import pytest

from enginegate.contract import Request
from enginegate.helpers import case_name

first_case = pytest.mark.cases(where=lambda case: case.settings.dtype == "float32")
METHODS = {
    "engine": {
        "run": ["probes"],
        "generate": ["requests"],
        "ranks": [],
        "evidence": [],
        "weights_only": [],
        "variant": ["settings"],
        "able_to": ["abilities"],
    },
    "reference": {"judge": ["run"], "judge_quality": ["run"], "judge_scales": [], "judge_accuracy": ["engine"]},
}


def test_answers(engine):
    with engine:
        assert engine.generate([Request((7, 8), 2)])[0].outputs[0].tokens == (7, 7)
        assert (engine.folder / "word").read_text() == "hello"


def test_fixtures(engine, reference, case, settings, adapters, prompts, similar):
    for fixture, methods in zip((engine, reference), METHODS.values(), strict=True):
        for name, wanted in methods.items():
            assert list(inspect.signature(getattr(fixture, name)).parameters)[: len(wanted)] == wanted
    assert (case.suite, case.tier, case.model_name, case.shape.layers) == ("demo", "smoke", "small", 2)
    assert (case.settings, case.tasks, bool(case.prompts), case.id[:10]) == (settings, (), True, "demo-small")
    assert (list(adapters), list(prompts), similar("abcde", "abcdf")) == ([], ["Say hello"], True)
    assert [report.rank for report in engine.ranks()] == [0]


@first_case
@pytest.mark.in_worker
@pytest.mark.parametrize("shape", [(2, 16)], ids=case_name)
def test_in_worker(engine, build_engine, run_engine, shape):
    assert (engine.word, callable(build_engine), callable(run_engine)) == ("hello", True, True)


@first_case
def test_fails(engine):
    assert engine.generate([Request((7,), 1)])[0].outputs[0].text == "goodbye"


@first_case
def test_known_fault(engine):
    assert engine.generate([Request((7,), 1)])[0].outputs[0].text == "goodbye"


@first_case
def test_never_run(engine):
    raise AssertionError("a waiver skips this")
