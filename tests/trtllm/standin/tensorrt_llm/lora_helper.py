from tensorrt_llm.strict import record

LoraConfig = record("tensorrt_llm.lora_helper.LoraConfig")
