import pytest

from enginegate import checks
from enginegate.gates import probes

test_conversion = checks.standard("conversion", optional=True)


def test_adapters_match_reference(engine, reference, adapters):
    reference.judge(engine.run(probes.mixed_adapters(adapters))).require()


def test_base_model_is_unchanged_beside_loaded_adapters(engine, reference, adapters):
    engine.run(probes.mixed_adapters(adapters))
    reference.judge(engine.run(probes.ragged_batch())).require()


def test_evicted_adapters_come_back_right(engine, reference, adapters, settings):
    if 1 < len(adapters) <= settings.adapter_slots:
        engine = engine.variant(adapter_slots=1)  # or none would be evicted
    reference.judge(engine.run(probes.evicted_adapters(adapters))).require()


@pytest.mark.cases(where=lambda case: case.settings.rounds_activations)
def test_weights_only_twin_matches_closely(engine, reference, adapters):
    reference.judge(engine.weights_only().run(probes.mixed_adapters(adapters))).require()


test_error_has_no_direction = checks.standard("direction", where=lambda case: case.tier != "smoke")
test_model_matches_reference_before_quantization = checks.standard("unquantized_source", optional=True)
