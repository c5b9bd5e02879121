from tensorrt_llm.strict import record

LoraConfig = record("tensorrt_llm._torch.peft.lora.config.LoraConfig", swap_gate_up_proj_lora_b_weight=True)
