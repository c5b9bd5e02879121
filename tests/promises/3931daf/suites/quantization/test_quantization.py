import pytest

from enginegate.gates import probes


def test_exported_scales_are_sound(reference):
    reference.judge_scales().require()


def test_engine_computes_what_the_checkpoint_says(engine, reference):
    reference.judge(engine.run(probes.ragged_batch())).require()


def test_recipe_is_no_worse_than_plain_rounding(engine, reference):
    reference.judge_quality(engine.run(probes.ragged_batch())).require()


@pytest.mark.cases(where=lambda case: case.tier != "smoke")
@pytest.mark.parametrize("probe", probes.TRIGGERS, ids=lambda probe: probe.__name__)
def test_trigger(engine, reference, probe):
    reference.judge(engine.run(probe())).require()


@pytest.mark.cases(where=lambda case: case.tasks)
def test_task_accuracy(engine, reference):
    reference.judge_accuracy(engine).require()


@pytest.mark.cases(where=lambda case: case.prompts)
def test_own_prompts(engine, reference, prompts):
    reference.judge(engine.run(probes.user_prompts(prompts))).require()


@pytest.mark.cases(where=lambda case: case.settings.rounds_activations)
def test_weights_only_twin_matches_closely(engine, reference):
    reference.judge(engine.weights_only().run(probes.ragged_batch(), probes.long_prompts())).require()
