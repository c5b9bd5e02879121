from enginegate import checks

test_conversion = checks.standard("conversion", optional=True)
test_exported_scales_are_sound = checks.standard("exported_scales")
test_engine_computes_what_the_checkpoint_says = checks.standard("ragged_batch")
test_recipe_is_no_worse_than_plain_rounding = checks.standard("quantization_quality")
test_trigger = checks.triggers(where=lambda case: case.tier != "smoke")
test_error_has_no_direction = checks.standard("direction", where=lambda case: case.tier != "smoke")
test_task_accuracy = checks.standard("task_accuracy")
test_own_prompts = checks.standard("user_prompts")
test_weights_only_twin_matches_closely = checks.standard("weights_only_twin")
test_model_matches_reference_before_quantization = checks.standard("unquantized_source", optional=True)
