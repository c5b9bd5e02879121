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


def test_ranks_hold_their_share(engine):
    engine.evidence().require()
