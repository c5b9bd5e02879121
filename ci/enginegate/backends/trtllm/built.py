"""What a built engine or checkpoint says of itself, set against what was asked for. Rewrites log a warning at most."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from enginegate.artifacts.model_files import layer_of, read_json, tensor_header
from enginegate.backends.trtllm.building import build_flags
from enginegate.contract import Evidence, Job
from enginegate.errors import InputError
from enginegate.plan.settings import WEIGHT_BITS

RANKS_FILE = "enginegate-ranks.json"
"""Beside an engine that we built: what each rank's checkpoint held."""
_QUANTS = {"W8A8_SQ": "int8_sq", "W8A16": "int8_wo", "W4A16": "int4_awq", "W4A8": "w4a8_awq", "NVFP4": "nvfp4"}


def quant_name(algorithm: object) -> str | None:
    """ModelOpt's name for the recipe, or for the nearest one of that width."""
    name = str(getattr(algorithm, "value", algorithm) or "NO_QUANT")
    known = _QUANTS | {"FP8": "fp8", "NO_QUANT": None}
    for prefix, quant in known.items():
        if name.startswith(prefix):
            return quant
    raise InputError(f"weights or a KV cache in {name} are not supported. Known: {', '.join(known)}.")


@dataclass(frozen=True)
class Built:
    model: Mapping[str, Any]
    build: Mapping[str, Any] | None
    """None for a checkpoint."""

    @classmethod
    def read(cls, folder: Path) -> "Built | None":
        """None for a Hugging Face folder."""
        config = read_json(folder / "config.json")
        if "build_config" in config and "pretrained_config" in config:
            return cls(config["pretrained_config"], config["build_config"])
        return cls(config, None) if "mapping" in config and "architecture" in config else None

    @property
    def plugins(self) -> Mapping[str, Any]:
        return (self.build or {}).get("plugin_config") or {}

    @property
    def reuses_blocks(self) -> bool:
        return bool(self.plugins.get("use_paged_context_fmha")) and not self.scores_prompts

    @property
    def scores_prompts(self) -> bool:
        return bool((self.build or {}).get("gather_context_logits"))

    def settings(self) -> dict[str, Any]:
        mapping, formats = self.model.get("mapping") or {}, self.model.get("quantization") or {}
        found = {
            "dtype": self.model.get("dtype"),
            "quant": quant_name(formats.get("quant_algo")),
            "kv_cache": quant_name(formats.get("kv_cache_quant_algo")),
            "tp": mapping.get("tp_size", 1),
            "pp": mapping.get("pp_size", 1),
            "ep": max(1, mapping.get("moe_ep_size", 1)),
        }
        if self.build is None:
            return found
        paged = str(self.build.get("kv_cache_type") or "paged").lower().endswith("paged")
        return found | {
            "max_batch_size": self.build.get("max_batch_size"),
            "max_seq_len": self.build.get("max_seq_len"),
            "beams": self.build.get("max_beam_width", 1),
            "gemm_plugin": bool(self.plugins.get("gemm_plugin")),
            # The LLM API refuses an engine that lacks any of the three.
            "attention_plugin": bool(
                self.plugins.get("gpt_attention_plugin") and self.plugins.get("remove_input_padding") and paged
            ),
            "context_fmha": "on" if self.plugins.get("context_fmha") else "off",
        }

    def longest_prompt(self, chunked: bool) -> int | None:
        build = self.build or {}
        packed = self.plugins.get("remove_input_padding") and self.plugins.get("context_fmha")
        limits = (None if packed else build.get("max_input_len"), None if chunked else build.get("max_num_tokens"))
        return min(filter(None, limits), default=None)

    def against(self, job: Job, ours: bool) -> Evidence:
        """`ours` is an engine that trtllm-build made from this job's flags."""
        built, flags = self.settings(), build_flags(job)
        asked = {name: getattr(job.settings, name) for name in built}
        if ours:
            asked |= {
                "max_seq_len": flags["max_seq_len"],
                "context_fmha": asked["context_fmha"].replace("fp32_acc", "on"),
            }
            for name in ("gather_context_logits", "max_prompt_embedding_table_size"):
                asked[name], built[name] = flags.get(name) or None, (self.build or {}).get(name) or None
            asked["lora_plugin"], built["lora_plugin"] = "lora_plugin" in flags, bool(self.plugins.get("lora_plugin"))
            if job.settings.prefill_chunk:
                asked["use_paged_context_fmha"] = True
                built["use_paged_context_fmha"] = bool(self.plugins.get("use_paged_context_fmha"))
        else:
            asked = {name: asked[name] for name in ("dtype", "quant", "kv_cache", "tp", "pp", "ep")}
        problems = [f"{name} is {built[name]}, not {value}" for name, value in asked.items() if built[name] != value]
        return Evidence("engine config", f"config.json records all {len(asked)} settings as asked", tuple(problems))


def measure_ranks(checkpoint: Path) -> dict[str, Any]:
    """Every family has an attention output matrix, and TP splits it evenly, so it stands for the rest."""
    config, ranks = read_json(checkpoint / "config.json"), []
    whole = config["hidden_size"] * config["num_attention_heads"]
    whole *= config.get("head_size") or config["hidden_size"] // config["num_attention_heads"]
    for file in sorted(checkpoint.glob("rank*.safetensors")):
        tensors = tensor_header(file)
        outputs = [tensor for name, tensor in tensors.items() if name.endswith("attention.dense.weight")]
        stacked = [tensor["shape"] for name, tensor in tensors.items() if name.endswith("mlp.proj.weight")]
        ranks.append(
            {
                "layers": len({layer_of(name) for name in tensors} - {None}),
                "bits_per_weight": max((8 * _size(tensor) / whole for tensor in outputs), default=0),
                "experts": next((shape[0] for shape in stacked if len(shape) == 3), None),
                "embedding": next(
                    (t["shape"] for name, t in tensors.items() if "vocab_embedding.weight" in name), None
                ),
            }
        )
    return {"version": 1, "ranks": ranks}


def _size(tensor: Mapping[str, Any]) -> int:
    start, end = tensor["data_offsets"]
    return int(end - start)


def rank_evidence(folder: Path, job: Job) -> Iterator[Evidence]:
    settings, shape = job.settings, job.shape
    files = len(list(folder.glob("rank*.engine")))
    problems = [f"there are {files} engine files for {settings.ranks} ranks"] * (files != settings.ranks)
    if not (folder / RANKS_FILE).is_file():
        yield Evidence("shards", f"{files} engine files; what each holds is not known", tuple(problems))
        return
    bits = WEIGHT_BITS[settings.quant] if settings.quant else 16
    for rank, held in enumerate(read_json(folder / RANKS_FILE)["ranks"]):
        if held["layers"] > math.ceil(shape.layers / settings.pp):
            problems.append(f"rank {rank} holds {held['layers']} of {shape.layers} layers at PP {settings.pp}")
        # Checkpoints may keep 4-bit codes one to a byte, and the build packs them.
        if not 0 < held["bits_per_weight"] <= max(bits, 8) / settings.tp * 1.05:
            problems.append(
                f"rank {rank} holds {held['bits_per_weight']:g} bits for each of the model's attention weights, "
                f"not {bits / settings.tp:g}"
            )
        if held["experts"] not in (None, shape.experts // settings.ep):
            problems.append(f"rank {rank} holds {held['experts']} of {shape.experts} experts at EP {settings.ep}")
        if held["embedding"] and settings.embedding != "auto":
            split = (held["embedding"][0] < shape.vocab, held["embedding"][1] < shape.hidden)
            if split != (settings.embedding == "vocab", settings.embedding == "hidden"):
                problems.append(f"rank {rank}'s embedding is {held['embedding']}, which is not '{settings.embedding}'")
    summary = f"each of {files} ranks was built from its own share, in {settings.quant or settings.dtype}"
    yield Evidence("shards", summary, tuple(problems))
