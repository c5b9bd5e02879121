from tensorrt_llm.strict import record

LoraConfig = record("tensorrt_llm.lora_helper.LoraConfig", swap_gate_up_proj_lora_b_weight=True)
