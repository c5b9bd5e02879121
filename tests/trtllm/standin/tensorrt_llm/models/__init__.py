"""Checkpoints hold true shards of the tensors that show a layout. The numbers come from the source folder."""

import json
from pathlib import Path

from tensorrt_llm.strict import recorded

_CALLS = "tensorrt_llm.models.PretrainedModel"


class PretrainedModel:
    def __init__(self, folder, dtype, mapping, embedding_split=None, quant_algo=None, kv_cache_quant_algo=None):
        self._mapping, self._split = mapping, embedding_split
        self._weights = next(Path(folder).glob("*.safetensors"))
        source = json.loads((Path(folder) / "config.json").read_text())
        sizes = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
        self.config = {name: source[name] for name in sizes} | {
            "architecture": source["architectures"][0],
            "dtype": dtype,
            "mapping": {name: getattr(mapping, name) for name in ("world_size", "tp_size", "pp_size", "moe_ep_size")},
            "quantization": {"quant_algo": quant_algo, "kv_cache_quant_algo": kv_cache_quant_algo},
            "source": str(self._weights.resolve().parent),
        }

    @recorded(f"{_CALLS}.save_checkpoint")
    def save_checkpoint(self, output_dir, save_config=True):
        import torch
        from safetensors.torch import load_file, save_file

        mapping, weights = self._mapping, load_file(self._weights)
        stage, part = divmod(mapping.rank, mapping.tp_size)
        dtype = torch.int8 if self.config["quantization"]["quant_algo"] else getattr(torch, self.config["dtype"])
        layers = self.config["num_hidden_layers"] // mapping.pp_size
        shards = {}
        for layer in range(layers):
            prefix = f"model.layers.{stage * layers + layer}."
            output = weights[f"{prefix}self_attn.o_proj.weight"].chunk(mapping.tp_size, dim=1)[part]
            shards[f"transformer.layers.{layer}.attention.dense.weight"] = output.to(dtype)
            if experts := [w for name, w in weights.items() if name.startswith(prefix) and name.endswith("w2.weight")]:
                own = torch.stack(experts).chunk(mapping.moe_ep_size)[part % mapping.moe_ep_size]
                shards[f"transformer.layers.{layer}.mlp.proj.weight"] = own.to(dtype)
        if stage == 0:
            table = weights["model.embed_tokens.weight"]
            table = table if self._split is None else table.chunk(mapping.tp_size, dim=self._split)[part]
            shards["transformer.vocab_embedding.weight"] = table
        file = Path(output_dir) / f"rank{mapping.rank}.safetensors"
        save_file({name: tensor.contiguous() for name, tensor in shards.items()}, file)
        if save_config:
            file.with_name("config.json").write_text(json.dumps(self.config))


class LLaMAForCausalLM(PretrainedModel):
    @staticmethod
    @recorded(f"{_CALLS}.from_hugging_face")
    def from_hugging_face(hf_model_or_dir, dtype, mapping, use_parallel_embedding=False, **more):
        split = more.get("embedding_sharding_dim", 0) if use_parallel_embedding else None
        return LLaMAForCausalLM(hf_model_or_dir, dtype, mapping, split)
