"""What a built engine or checkpoint says of itself, set against what was asked for.

When trtllm-build rewrites a flag, it logs a warning at most.
"""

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
_QUANTS = {
    "W4A16_MXFP4": "mxfp4",
    "W4A8_MXFP4": "mxfp4",
    "W4A16_NVFP4": "nvfp4_wo",
    "MIXED_PRECISION": "mixed",
    "MXFP8": "fp8",
    "W8A8_SQ": "int8_sq",
    "W8A16": "int8_wo",
    "W4A16": "int4_awq",
    "W4A8": "w4a8_awq",
    "NVFP4": "nvfp4",
    "FP8": "fp8",
    "NO_QUANT": None,
}
"""By how the name of TensorRT-LLM's algorithm starts. The first that matches counts."""
_UNQUANTIZED_BITS = 16
"""The backend builds only float16 and bfloat16."""
_FEWEST_STORED_BITS = 8
"""Checkpoints may keep 4-bit codes one to a byte, and the build packs them."""
_SHARE_MARGIN = 1.05
"""A rank may hold this much more than its even share of a matrix."""


def quant_name(algorithm: object) -> str | None:
    """ModelOpt's name for the recipe, or for the nearest one of that width."""
    name = str(getattr(algorithm, "value", algorithm) or "NO_QUANT")
    for prefix, quant in _QUANTS.items():
        if name.startswith(prefix):
            return quant
    raise InputError(f"weights or a KV cache in {name} are not supported. Known: {', '.join(_QUANTS)}.")


@dataclass(frozen=True)
class Built:
    """The config.json of a TensorRT-LLM engine or checkpoint: its part on the model, and its part on the build."""

    model: Mapping[str, Any]
    build: Mapping[str, Any] | None
    """None for a checkpoint."""

    @classmethod
    def read(cls, folder: Path) -> "Built | None":
        """Read a folder's config.json. None for a Hugging Face folder."""
        config = read_json(folder / "config.json")
        if "build_config" in config and "pretrained_config" in config:
            return cls(config["pretrained_config"], config["build_config"])
        if "mapping" in config and "architecture" in config:
            return cls(config, None)
        return None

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
        """The fields of `Settings` that the config records."""
        mapping = self.model.get("mapping") or {}
        formats = self.model.get("quantization") or {}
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
        """The engine's own limit on a prompt, if it has one, with or without chunked prefill."""
        build = self.build or {}
        packed = self.plugins.get("remove_input_padding") and self.plugins.get("context_fmha")
        limits = []
        if not packed:
            limits.append(build.get("max_input_len"))
        if not chunked:
            limits.append(build.get("max_num_tokens"))
        return min(filter(None, limits), default=None)

    def against(self, job: Job, ours: bool) -> Evidence:
        """Set the config against the job's settings. `ours` is an engine that trtllm-build made from its flags."""
        built = self.settings()
        flags = build_flags(job)
        if ours:
            asked = {name: getattr(job.settings, name) for name in built}
            asked["max_seq_len"] = flags["max_seq_len"]
            asked["context_fmha"] = asked["context_fmha"].replace("fp32_acc", "on")
            for name in ("gather_context_logits", "max_prompt_embedding_table_size"):
                asked[name] = flags.get(name) or None
                built[name] = (self.build or {}).get(name) or None
            asked["lora_plugin"] = "lora_plugin" in flags
            built["lora_plugin"] = bool(self.plugins.get("lora_plugin"))
            if job.settings.prefill_chunk:
                asked["use_paged_context_fmha"] = True
                built["use_paged_context_fmha"] = bool(self.plugins.get("use_paged_context_fmha"))
        else:
            asked = {name: getattr(job.settings, name) for name in ("dtype", "quant", "kv_cache", "tp", "pp", "ep")}
        problems = [f"{name} is {built[name]}, not {value}" for name, value in asked.items() if built[name] != value]
        return Evidence("engine config", f"config.json records all {len(asked)} settings as asked", tuple(problems))


def measure_ranks(checkpoint: Path) -> dict[str, Any]:
    """What each rank's file of a checkpoint holds, as RANKS_FILE records it.

    Every family has an attention output matrix, and TP splits it evenly, so it stands for the rest.
    """
    config = read_json(checkpoint / "config.json")
    hidden = config["hidden_size"]
    heads = config["num_attention_heads"]
    head_size = config.get("head_size") or hidden // heads
    matrix_weights = hidden * heads * head_size
    files = sorted(checkpoint.glob("rank*.safetensors"))
    return {"version": 1, "ranks": [_measure_rank(file, matrix_weights) for file in files]}


def _measure_rank(file: Path, matrix_weights: int) -> dict[str, Any]:
    """Measure one rank's file. `matrix_weights` is how many weights a whole attention output matrix has."""
    tensors = tensor_header(file)
    layers = {layer_of(name) for name in tensors} - {None}
    attention_bits = [_bits(tensor) for name, tensor in tensors.items() if name.endswith("attention.dense.weight")]
    mlp_shapes = [tensor["shape"] for name, tensor in tensors.items() if name.endswith("mlp.proj.weight")]
    expert_counts = [shape[0] for shape in mlp_shapes if len(shape) == 3]  # experts are stacked along a third axis
    embedding_shapes = [tensor["shape"] for name, tensor in tensors.items() if "vocab_embedding.weight" in name]
    return {
        "layers": len(layers),
        "bits_per_weight": max(attention_bits) / matrix_weights if attention_bits else 0,
        "experts": expert_counts[0] if expert_counts else None,
        "embedding": embedding_shapes[0] if embedding_shapes else None,
    }


def _bits(tensor: Mapping[str, Any]) -> int:
    start, end = tensor["data_offsets"]
    return 8 * int(end - start)


def rank_evidence(folder: Path, job: Job) -> Iterator[Evidence]:
    """Whether each rank has an engine and, where RANKS_FILE says, whether it was built from its own share."""
    settings = job.settings
    files = len(list(folder.glob("rank*.engine")))
    problems = []
    if files != settings.ranks:
        problems.append(f"there are {files} engine files for {settings.ranks} ranks")
    if not (folder / RANKS_FILE).is_file():
        yield Evidence("shards", f"{files} engine files; what each holds is not known", tuple(problems))
        return
    for rank, held in enumerate(read_json(folder / RANKS_FILE)["ranks"]):
        problems += _rank_problems(rank, held, job)
    summary = f"each of {files} ranks was built from its own share, in {settings.quant or settings.dtype}"
    yield Evidence("shards", summary, tuple(problems))


def _rank_problems(rank: int, held: Mapping[str, Any], job: Job) -> list[str]:
    settings = job.settings
    shape = job.shape
    problems = []
    if held["layers"] > math.ceil(shape.layers / settings.pp):
        problems.append(f"rank {rank} holds {held['layers']} of {shape.layers} layers at PP {settings.pp}")

    bits = WEIGHT_BITS[settings.quant] if settings.quant else _UNQUANTIZED_BITS
    most_bits = max(bits, _FEWEST_STORED_BITS) / settings.tp * _SHARE_MARGIN
    if not 0 < held["bits_per_weight"] <= most_bits:
        problems.append(
            f"rank {rank} holds {held['bits_per_weight']:g} bits for each of the model's attention weights, "
            f"not {bits / settings.tp:g}"
        )

    if held["experts"] not in (None, shape.experts // settings.ep):
        problems.append(f"rank {rank} holds {held['experts']} of {shape.experts} experts at EP {settings.ep}")

    if held["embedding"] and settings.embedding != "auto":
        split = (held["embedding"][0] < shape.vocab, held["embedding"][1] < shape.hidden)
        asked_split = (settings.embedding == "vocab", settings.embedding == "hidden")
        if split != asked_split:
            problems.append(f"rank {rank}'s embedding is {held['embedding']}, which is not '{settings.embedding}'")
    return problems
