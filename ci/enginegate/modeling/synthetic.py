"""Makes the seeded miniatures and adapters, with weights large enough that a defect moves the output."""

import copy
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from enginegate.artifacts import bundled
from enginegate.artifacts.miniatures import SPECIAL_TOKENS, VOCAB
from enginegate.artifacts.model_files import layer_of
from enginegate.errors import InputError, unknown
from enginegate.modeling.linears import is_linear, matrix_of
from enginegate.modeling.loading import load_model
from enginegate.plan.settings import Dtype

_CHAT_TEMPLATE = (
    "<|begin|>{% for turn in messages %}<|{{ turn.role }}|>{{ turn.content }}<|turn|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# Ranks differ, alpha is never the rank, and one adapter is rank-stabilised: each catches its own scaling defect.
_ADAPTER_KINDS = ((8, 16, False), (4, 6, True), (16, 8, False))
VIRTUAL_TOKENS = 8
ADAPTER_STRENGTH = 0.15
"""The size of an adapter's update, relative to the weight that it changes."""


def make_miniature(config: dict[str, Any], out: Path) -> None:
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**copy.deepcopy(config)))
    random = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=random)
        if parameter.ndim == 1:
            values = 0.1 * noise + (0 if name.endswith("bias") else 1)
        elif layer_of(name) is None:
            # A head of this size gives logits as spread out as a trained model's.
            is_head = parameter is model.get_output_embeddings().weight
            values = noise * (2.5 / parameter.shape[-1] ** 0.5 if is_head else 1)
        else:
            fan_in = parameter.shape[0 if config["model_type"] == "gpt2" else -1]
            values = noise / fan_in**0.5
            if config["model_type"] == "phimoe" and "down_proj" in name:
                values *= 0.3  # its router gives each chosen expert a weight of 1, where Mixtral's share one
        parameter.data.copy_(values)
    model.generation_config.eos_token_id = [SPECIAL_TOKENS.index(token) for token in ("<|end|>", "<|turn|>")]
    model.save_pretrained(out)
    _make_tokenizer().save_pretrained(out)


def _make_tokenizer() -> Any:
    bytes_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = bytes_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=list(SPECIAL_TOKENS),
        initial_alphabet=bytes_level.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(bundled.passages() + bundled.calibration_text(), trainer)
    pad, begin, end = SPECIAL_TOKENS[:3]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{begin} $A", special_tokens=[(begin, SPECIAL_TOKENS.index(begin))]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token=pad,
        bos_token=begin,
        eos_token=end,
        chat_template=_CHAT_TEMPLATE,
    )


def make_adapters(source: Path, targets: Sequence[str], count: int, only_rank: int, dtype: Dtype, out: Path) -> None:
    """Write `count` LoRA adapters in peft's format. With no targets they cover every linear layer."""
    model = load_model(source, "bfloat16")
    linears = {
        name: module for name, module in model.named_modules() if is_linear(module) and layer_of(name) is not None
    }
    known = {name.rpartition(".")[2] for name in linears}
    for target in set(targets) - known:
        raise InputError(f"lora_targets: {unknown('module', target, known)}")
    chosen = sorted(targets or known)
    for index in range(count):
        rank, alpha, stabilised = _ADAPTER_KINDS[index % len(_ADAPTER_KINDS)]
        rank = only_rank or rank
        scale = alpha / (rank**0.5 if stabilised else rank)
        random = torch.Generator().manual_seed(index)
        tensors = {}
        for name, module in linears.items():
            if name.rpartition(".")[2] in chosen:
                weight = matrix_of(module).float()
                size = ADAPTER_STRENGTH * weight.square().mean(dim=1, keepdim=True).sqrt() / scale
                down = torch.randn(rank, weight.shape[1], generator=random) / rank**0.5
                up = torch.randn(weight.shape[0], rank, generator=random) * size
                tensors[f"base_model.model.{name}.lora_A.weight"] = down.to(getattr(torch, dtype))
                tensors[f"base_model.model.{name}.lora_B.weight"] = up.to(getattr(torch, dtype))
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": alpha, "use_rslora": stabilised}
        _save_adapter(out / f"adapter{index}", config | {"target_modules": chosen}, tensors)


def make_prompt_adapter(source: Path, out: Path) -> None:
    """Write a prompt-tuning adapter whose virtual tokens are blends of real ones."""
    embeddings = load_model(source, "bfloat16").get_input_embeddings().weight
    picked = torch.randint(len(embeddings), (2, VIRTUAL_TOKENS), generator=torch.Generator().manual_seed(0))
    config = {"peft_type": "PROMPT_TUNING", "num_virtual_tokens": VIRTUAL_TOKENS}
    _save_adapter(out / "tuned_prompt", config, {"prompt_embeddings": embeddings[picked].float().sum(dim=0) * 0.7})


def _save_adapter(folder: Path, config: dict[str, Any], tensors: dict[str, torch.Tensor]) -> None:
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"task_type": "CAUSAL_LM", **config}, indent=1))
    save_file(tensors, folder / "adapter_model.safetensors")
