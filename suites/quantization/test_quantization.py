import pytest

from enginegate.gates import probes


def test_engine_computes_what_the_checkpoint_says(engine, reference):
    reference.judge(engine.run(probes.ragged_batch())).require()


def test_recipe_is_no_worse_than_plain_rounding(engine, reference):
    reference.judge_quality(engine.run(probes.ragged_batch())).require()


def test_exported_scales_are_sound(reference):
    reference.judge_scales().require()


@pytest.mark.cases(where=lambda case: case.settings.rounds_activations)
def test_weights_only_twin_matches_closely(engine, reference):
    reference.judge(engine.weights_only().run(probes.ragged_batch())).require()
