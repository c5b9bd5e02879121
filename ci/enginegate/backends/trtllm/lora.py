"""What TensorRT-LLM must be told about a job's adapters before it serves any."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from enginegate.artifacts.model_files import adapter_config
from enginegate.backends.trtllm.line import LlmRuntime
from enginegate.contract import Adapter, Job
from enginegate.errors import InputError, unknown

FAMILIES_WITHOUT_LORA = ("gpt2", "gptj")
_PLANNED_RANK = 64
"""The rank to plan for where an adapter is not yet on disk and the settings name none."""
_PEFT_DEFAULT_RANK = 8
"""The rank of an adapter whose config states none."""
_ROLES = {
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "qkv_proj": "attn_qkv",
    "query_key_value": "attn_qkv",
    "o_proj": "attn_dense",
    "dense": "attn_dense",
    # Upstream's names for these two are the other way round from what they suggest.
    "gate_proj": "mlp_h_to_4h",
    "up_proj": "mlp_gate",
    "gate_up_proj": "mlp_gate_up",
    "down_proj": "mlp_4h_to_h",
    "w1": "moe_h_to_4h",
    "w2": "moe_4h_to_h",
    "w3": "moe_gate",
    "gate": "moe_router",
}
"""TensorRT-LLM's name for each module that an adapter may target."""
_PHI3_ENGINE_ROLES = {"gate_up_proj": "mlp_h_to_4h", "up_proj": "mlp_h_to_4h"}
"""The engine's Phi-3 keeps gate and up as one matrix, whatever the checkpoint calls it."""


@dataclass(frozen=True)
class Lora:
    """A job's LoRA adapters taken together: every module that any of them targets, and their highest rank."""

    modules: dict[str, str]
    """From TensorRT-LLM's names to the checkpoint's."""
    rank: int
    count: int
    example: Adapter

    @property
    def names(self) -> dict[str, str]:
        """`modules`, and all of Q, K and V. TensorRT-LLM looks up the name of any that an adapter leaves out."""
        return {"attn_q": "q_proj", "attn_k": "k_proj", "attn_v": "v_proj"} | self.modules


def is_prompt_tuning(adapter: Adapter) -> bool:
    return adapter.path.is_dir() and adapter_config(adapter.path)["peft_type"] == "PROMPT_TUNING"


def tunes_prompts(job: Job) -> bool:
    return "prompt tuning" in job.extras or any(map(is_prompt_tuning, job.adapters))


def lora_of(job: Job, runtime: LlmRuntime) -> Lora | None:
    """The job's LoRA adapters, if it has any.

    Adapters that are only planned, and not yet on disk, are taken to have the model's `lora_targets`.
    """
    adapters = [adapter for adapter in job.adapters if not is_prompt_tuning(adapter)]
    if not adapters:
        return None
    planned: dict[str, Any] = {
        "r": job.settings.lora_rank or _PLANNED_RANK,
        "target_modules": job.lora_targets or "q_proj",
    }
    roles = _ROLES
    if runtime != "pytorch" and job.shape.family.startswith("phi3"):
        roles = _ROLES | _PHI3_ENGINE_ROLES
    modules = {}
    ranks = []
    for adapter in adapters:
        config = adapter_config(adapter.path) if adapter.path.is_dir() else planned
        ranks.append(config.get("r", _PEFT_DEFAULT_RANK))
        ranks += config.get("rank_pattern", {}).values()
        for target in _targets(config):
            if target not in roles:
                raise InputError(f"{adapter.path}: TensorRT-LLM cannot adapt this: {unknown('module', target, roles)}")
            modules[roles[target]] = target
    return Lora(modules=dict(sorted(modules.items())), rank=max(ranks), count=len(adapters), example=adapters[0])


def _targets(config: Mapping[str, Any]) -> list[str]:
    """The modules that an adapter's config targets, each by the last part of its name."""
    targets = config.get("target_modules") or ()
    if isinstance(targets, str):
        targets = [targets]
    return [name.rpartition(".")[2] for name in targets]
