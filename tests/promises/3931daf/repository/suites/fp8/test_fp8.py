"""Each test runs once for each case of suite.yaml."""

import pytest
from enginegate.gates import probes


def test_generation(engine, reference, settings):
    extra = [probes.beams()] if settings.beams > 1 else []
    reference.judge(engine.run(probes.ragged_batch(), *extra)).require()


@pytest.mark.parametrize("probe", probes.TRIGGERS, ids=lambda probe: probe.__name__)
@pytest.mark.cases(where=lambda case: case.tier != "smoke")
def test_hard_input(engine, reference, probe):
    reference.judge(engine.run(probe())).require()


@pytest.mark.cases(where=lambda case: case.prompts)
def test_prompts(engine, reference, prompts):
    """Name a file under `prompts` in suite.yaml."""
    reference.judge(engine.run(probes.user_prompts(prompts))).require()


@pytest.mark.cases(where=lambda case: case.tasks)
def test_accuracy(engine, reference):
    """List `tasks` in suite.yaml."""
    reference.judge_accuracy(engine).require()


def test_scales(reference):
    reference.judge_scales().require()


def test_quality(engine, reference):
    """The recipe must cost no more than plain rounding does."""
    reference.judge_quality(engine.run(probes.ragged_batch())).require()


@pytest.mark.cases(where=lambda case: case.settings.rounds_activations)
def test_weights_alone(engine, reference):
    """Rounded activations are noisy, and would hide a small defect."""
    twin = engine.weights_only()
    reference.judge(twin.run(probes.ragged_batch(), probes.long_prompts())).require()
