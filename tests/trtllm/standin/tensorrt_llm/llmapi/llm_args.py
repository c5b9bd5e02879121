import pydantic

from tensorrt_llm.strict import LINE, record, recorded

_LAYOUT = {"tensor_parallel_size": 1, "pipeline_parallel_size": 1, "context_parallel_size": 1, "dtype": "auto"}
TorchLlmArgs = record("tensorrt_llm.LLM", max_num_tokens=8192, max_beam_width=1, **_LAYOUT)
if LINE == "1.2":
    TrtLlmArgs = record("tensorrt_llm._tensorrt_engine.LLM", **_LAYOUT)
KvCacheConfig = record("tensorrt_llm.llmapi.KvCacheConfig", enable_block_reuse=True, dtype="auto", tokens_per_block=32)
SamplingParams = record("tensorrt_llm.SamplingParams", max_tokens=32, n=1, add_special_tokens=True)


class Speculation(pydantic.BaseModel, extra="forbid"):
    decoding_type: str = pydantic.Field(pattern="^(NGram|MTP|Eagle3?)$")
    max_draft_len: int
    enable_penalty: bool = False

    @property
    def in_one_model(self):
        """Such drafts are checked inside the model, and a sampler of their own takes the tokens."""
        return self.decoding_type != "NGram"


def speculation_of(args):
    """What `LLM` makes of the option. On 1.2 a plain mapping has lost the class that it stood for."""
    config = args.speculative_config
    if not isinstance(config, dict):
        return config
    if LINE == "1.2":
        raise ValueError(f"Unrecognized speculative config type {type(config)}")
    return Speculation(**config)


@recorded("tensorrt_llm.llmapi.llm_args.update_llm_args_with_extra_dict")
def update_llm_args_with_extra_dict(llm_args, llm_args_dict):
    """What trtllm-serve does to its options file."""
    if "hf_revision" in llm_args_dict:
        llm_args_dict["revision"] = llm_args_dict.pop("hf_revision")
    if LINE == "1.2" and "speculative_config" in llm_args_dict:
        fields = llm_args_dict["speculative_config"]
        llm_args_dict["speculative_config"] = Speculation(decoding_type=fields.pop("decoding_type", ""), **fields)
    return llm_args | llm_args_dict
