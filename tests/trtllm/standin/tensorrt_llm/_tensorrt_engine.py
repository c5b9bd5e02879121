"""The LLM API over a TensorRT engine."""

import json
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

from tensorrt_llm import llmapi
from tensorrt_llm.builder import build
from tensorrt_llm.llmapi.llm_args import TrtLlmArgs


class LLM(llmapi.LLM):
    arguments, on_engine = TrtLlmArgs, True

    def load(self, folder):
        from tensorrt_llm.compute import engine_model

        self._folder = folder = self._built(folder)
        config, args = json.loads((folder / "config.json").read_text()), self.args
        self._limits, model = SimpleNamespace(**config["build_config"]), config["pretrained_config"]
        plugins = self._limits.plugin_config
        if not (plugins["gpt_attention_plugin"] and plugins["remove_input_padding"] and plugins["paged_kv_cache"]):
            raise RuntimeError("in-flight batching needs the attention plugin, packed input and a paged KV cache")
        if args.kv_cache_config.dtype != "auto":
            raise ValueError("an engine's KV cache format is fixed by its build")
        for name, size in (("tensor_parallel_size", "tp_size"), ("pipeline_parallel_size", "pp_size")):
            if getattr(args, name) not in (1, model["mapping"][size]):
                raise ValueError(f"{name} contradicts the engine")
            setattr(args, name, model["mapping"][size])
        self.reuses = self.reuses and plugins["use_paged_context_fmha"] and not self._limits.gather_context_logits
        args.quant_config = SimpleNamespace(**model["quantization"])
        return engine_model(model)

    def _built(self, folder):
        from tensorrt_llm.mapping import Mapping
        from tensorrt_llm.models import LLaMAForCausalLM

        config, args = json.loads((folder / "config.json").read_text()), self.args
        if "build_config" in config:
            return folder
        self._scratch = tempfile.TemporaryDirectory()
        scratch = Path(self._scratch.name)
        if "mapping" not in config:
            layout = {"tp_size": args.tensor_parallel_size, "pp_size": args.pipeline_parallel_size}
            if args.moe_expert_parallel_size:
                layout |= {"moe_ep_size": args.moe_expert_parallel_size, "moe_tp_size": args.moe_tensor_parallel_size}
            for rank in range(world := layout["tp_size"] * layout["pp_size"]):
                mapping = Mapping(world_size=world, rank=rank, **layout)
                model = LLaMAForCausalLM.from_hugging_face(hf_model_or_dir=folder, dtype=args.dtype, mapping=mapping)
                model.save_checkpoint(output_dir=scratch)
            folder = scratch
        sizes = {name: value for name, value in vars(args.build_config).items() if value is not None}
        build({"checkpoint_dir": folder, "output_dir": scratch / "engine"} | sizes)
        return scratch / "engine"

    def admit(self, prompt, params, lora_request):
        limits = self._limits
        if len(prompt) + params.max_tokens > limits.max_seq_len or (params.best_of or 1) > limits.max_beam_width:
            raise ValueError("the request is past the engine's limits")
        if params.return_context_logits and not limits.gather_context_logits:
            raise ValueError("the engine was built without gather_context_logits")
        if params.return_generation_logits and not self.args.gather_generation_logits:
            raise ValueError("generation logits need gather_generation_logits")
        if lora_request and not limits.plugin_config["lora_plugin"]:
            raise ValueError("the engine was built without the LoRA plugin")

    def save(self, engine_dir):
        for file in (self._folder / "config.json", *self._folder.glob("rank*.engine")):
            shutil.copy(file, engine_dir)
