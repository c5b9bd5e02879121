from pathlib import Path

from tensorrt_llm.strict import LINE, record


class LoRARequest(record("tensorrt_llm.executor.request.LoRARequest", lora_path="")):
    def __init__(self, **given):
        super().__init__(**given)
        if not self.lora_path or not Path(self.lora_path).exists():
            raise ValueError(f"lora_path ({self.lora_path}) does not exist")


if LINE == "1.2":
    PromptAdapterRequest = record("tensorrt_llm.executor.request.PromptAdapterRequest")
