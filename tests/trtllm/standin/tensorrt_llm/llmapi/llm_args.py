from tensorrt_llm.strict import LINE, record

_LAYOUT = {"tensor_parallel_size": 1, "pipeline_parallel_size": 1, "dtype": "auto"}
TorchLlmArgs = record("tensorrt_llm.LLM", max_num_tokens=8192, max_beam_width=1, **_LAYOUT)
if LINE == "1.2":
    TrtLlmArgs = record("tensorrt_llm._tensorrt_engine.LLM", **_LAYOUT)
KvCacheConfig = record("tensorrt_llm.llmapi.KvCacheConfig", enable_block_reuse=True, dtype="auto")
SamplingParams = record("tensorrt_llm.SamplingParams", max_tokens=32, n=1, add_special_tokens=True)
