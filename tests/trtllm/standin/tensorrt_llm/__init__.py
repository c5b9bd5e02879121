from tensorrt_llm.llmapi import LLM, SamplingParams
from tensorrt_llm.strict import LINE

__all__ = ["LLM", "SamplingParams"]
print(f"[TensorRT-LLM] TensorRT LLM version: {LINE} (stand-in)")
