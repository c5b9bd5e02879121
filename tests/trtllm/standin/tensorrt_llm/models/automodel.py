from tensorrt_llm.models import LLaMAForCausalLM
from tensorrt_llm.strict import recorded


class AutoModelForCausalLM:
    @staticmethod
    @recorded("tensorrt_llm.models.automodel.AutoModelForCausalLM.get_trtllm_model_class")
    def get_trtllm_model_class(hf_model_or_dir, trust_remote_code=False):
        return LLaMAForCausalLM
