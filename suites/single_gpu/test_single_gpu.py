from enginegate import checks

TRIGGERED_IN_SMOKE = ("pythia-14m", "mini-phi3", "tinyllama")

test_conversion = checks.standard("conversion", optional=True)
test_generation_matches_reference = checks.standard("ragged_batch")
test_beams_match_reference = checks.standard("beams")
test_trigger = checks.triggers(where=lambda case: case.tier != "smoke" or case.model_name in TRIGGERED_IN_SMOKE)
test_task_accuracy = checks.standard("task_accuracy")
test_own_prompts = checks.standard("user_prompts")
