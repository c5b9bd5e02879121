from tensorrt_llm.llmapi.llm import LLM, RequestError
from tensorrt_llm.llmapi.llm_args import KvCacheConfig, SamplingParams
from tensorrt_llm.strict import LINE, record

__all__ = ["LLM", "KvCacheConfig", "RequestError", "SamplingParams"]
GuidedDecodingParams = record("tensorrt_llm.llmapi.GuidedDecodingParams")
if LINE == "1.2":
    BuildConfig = record("tensorrt_llm.llmapi.BuildConfig")
    ExtendedRuntimePerfKnobConfig = record("tensorrt_llm.llmapi.ExtendedRuntimePerfKnobConfig")
