from enginegate import checks, runtime

test_scales = checks.standard("exported_scales")
test_generation = checks.standard("ragged_batch")
test_quality = checks.standard("quantization_quality")
test_adapters = checks.standard("adapters")
test_task = checks.standard("task_accuracy")


def test_processor(engine):
    runtime.logits_processor(engine).require()


def test_own_assertion(engine):
    assert len(engine.ranks()) == 1
