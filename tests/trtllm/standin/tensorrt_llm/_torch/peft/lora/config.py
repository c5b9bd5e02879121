from tensorrt_llm.strict import record

LoraConfig = record("tensorrt_llm._torch.peft.lora.config.LoraConfig")
