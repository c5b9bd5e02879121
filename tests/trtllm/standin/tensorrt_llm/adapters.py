"""How a LoRA adapter is read."""

import json
import shutil
import tempfile
from pathlib import Path

from safetensors.torch import load_file, save_file

_QKV = {"attn_q", "attn_k", "attn_v"}


def check_adapter(path, lora):
    config = json.loads((path / "adapter_config.json").read_text())
    roles = set(lora.lora_target_modules)
    served = {lora.trtllm_modules_to_hf_modules[role] for role in roles}
    if config["r"] > lora.max_lora_rank or set(config["target_modules"]) - served:
        raise ValueError("the adapter does not fit the lora_config")
    if roles & _QKV:
        # Whichever of the three is missing gets zeros, under its name in the checkpoint.
        for role in sorted(_QKV - set(lora.trtllm_modules_to_hf_modules)):
            raise KeyError(role)


def with_halves_swapped(path, scratch):
    """Right for an engine, whose fused matrix has the up projection first. The PyTorch runtime's has it second."""
    copy = Path(shutil.copytree(path, tempfile.mkdtemp(dir=scratch), dirs_exist_ok=True))
    tensors = load_file(path / "adapter_model.safetensors")
    for name, tensor in tensors.items():
        if "gate_up_proj.lora_B" in name:
            tensors[name] = tensor.roll(len(tensor) // 2, dims=0)
    save_file(tensors, copy / "adapter_model.safetensors")
    return copy
