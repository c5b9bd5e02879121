"""Makes the seeded miniatures and adapters, with weights large enough that a defect moves the output."""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from enginegate.artifacts import bundled
from enginegate.artifacts.miniatures import SPECIAL_TOKENS, VOCAB
from enginegate.artifacts.model_files import layer_of
from enginegate.errors import InputError, SetupError, unknown
from enginegate.modeling.deferred import Deferred, deferred_model
from enginegate.modeling.linears import EXPERT_ROLES, is_linear, matrix_of
from enginegate.modeling.loading import blank_model, text_modules
from enginegate.modeling.weights import open_checkpoint
from enginegate.plan.settings import Dtype

_CHAT_TEMPLATE = (
    "<|begin|>{% for turn in messages %}<|{{ turn.role }}|>{{ turn.content }}<|turn|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_LOGIT_SPREAD = 2.5
"""An output layer scaled to this gives logits as spread out as a trained model's."""
_EXPERT_SIZES = {"phimoe": 0.3, "deepseek_v3": 0.3, "deepseek_v32": 0.3}
"""These routers' weights sum to 2 or more, where Mixtral's sum to 1, so their experts' outputs are made smaller."""
_ROUTING_BIAS = 0.05
"""The spread of the bias with which DeepSeek's router balances its experts."""
_SPREAD_AND_CENTRE = {"A_log": (1.0, -1.5), "dt_bias": (0.5, -2.0), "sinks": (1.0, 1.0)}
"""The first two make a recurrent state last for tens of tokens. The third gives a sink a real share of attention."""
VIRTUAL_TOKENS = 8
"""The length of the tuned prompt."""
_BLEND = 0.7
"""Brings the sum of two embeddings back to about the size of one."""
ADAPTER_STRENGTH = 0.15
"""The size of an adapter's update, relative to the weight that it changes."""


@dataclass(frozen=True)
class _AdapterKind:
    """The settings of a LoRA adapter that decide by how much its update is multiplied."""

    rank: int
    alpha: int
    rank_stabilised: bool = False

    @property
    def scale(self) -> float:
        if self.rank_stabilised:
            return self.alpha / float(self.rank**0.5)
        return self.alpha / self.rank


_ADAPTER_KINDS = (
    _AdapterKind(rank=8, alpha=16),
    _AdapterKind(rank=4, alpha=6, rank_stabilised=True),
    _AdapterKind(rank=16, alpha=8),
)
"""Ranks differ, alpha is never the rank, and one adapter is rank-stabilised: each catches its own scaling defect."""


def make_miniature(config: dict[str, Any], out: Path) -> None:
    """Write a model of this configuration with seeded random weights, and a tokenizer trained on the bundled text."""
    family = config["model_type"]
    if family not in transformers.CONFIG_MAPPING:
        raise SetupError(f"transformers {transformers.__version__} has no {family} models. Install a newer one.")
    model = blank_model(transformers.AutoConfig.for_model(**copy.deepcopy(config)))
    head = model.get_output_embeddings().weight
    embedding = model.get_input_embeddings()
    random = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=random)
        if parameter is head:
            values = noise * (_LOGIT_SPREAD / float(noise.shape[-1] ** 0.5))
        elif parameter is embedding.weight:
            values = noise / float(getattr(embedding, "embed_scale", 1))
        elif noise.ndim == 1 or name.endswith("bias"):
            values = _vector(name, noise, parameter)
        else:
            values = _matrix(name, noise, family)
        parameter.data.copy_(values)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.copy_(_ROUTING_BIAS * torch.randn(buffer.shape, generator=random))
    model.generation_config.eos_token_id = [SPECIAL_TOKENS.index(token) for token in ("<|end|>", "<|turn|>")]
    model.save_pretrained(out)
    _make_tokenizer().save_pretrained(out)


def _vector(name: str, noise: torch.Tensor, initial: torch.Tensor) -> torch.Tensor:
    """Scale standard normal noise to suit the bias, norm or other list of numbers that has this name."""
    if _short_name(name) in _SPREAD_AND_CENTRE:
        spread, centre = _SPREAD_AND_CENTRE[_short_name(name)]
        return spread * noise + centre
    # Some norms multiply by their weight, which starts at 1, and others by 1 more than it.
    starts_at_one = bool((initial == 1).all())
    return 0.1 * noise + (1 if starts_at_one else 0)


def _matrix(name: str, noise: torch.Tensor, family: str) -> torch.Tensor:
    """Scale standard normal noise so that the matrix of this name keeps its input's size."""
    if layer_of(name) is None:
        return noise
    transposed = family == "gpt2" or (family == "gpt_oss" and ".experts." in name)
    fan_in = noise.shape[-2] if transposed else noise.shape[-1]
    values: torch.Tensor = noise / fan_in**0.5
    if ".experts." in name and "down_proj" in name:
        values *= _EXPERT_SIZES.get(family, 1)
    return values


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
    """Write `count` LoRA adapters in peft's format.

    With no targets they cover every linear layer that peft can adapt alone. Unless `only_rank` is 0, they all have
    that rank.
    """
    model = _unread_model(source)
    linears = {name: module for name, module in text_modules(model).items() if is_linear(module)}
    known = {_short_name(name) for name in linears}
    for target in targets:
        if target not in known:
            raise InputError(f"lora_targets: {unknown('module', target, known)}")
    chosen = sorted(targets or known - _left_out_by_default(model))
    adapted = {name: module for name, module in linears.items() if _short_name(name) in chosen}
    if any(_short_name(name) in chosen and name not in adapted for name, _ in model.named_modules()):
        chosen = sorted(adapted)  # a tower has layers of the same short names
    for index in range(count):
        kind = _ADAPTER_KINDS[index % len(_ADAPTER_KINDS)]
        if only_rank:
            kind = replace(kind, rank=only_rank)
        config = {
            "peft_type": "LORA",
            "r": kind.rank,
            "lora_alpha": kind.alpha,
            "use_rslora": kind.rank_stabilised,
            "target_modules": chosen,
        }
        _save_adapter(out / f"adapter{index}", config, _lora_matrices(adapted, kind, dtype, seed=index))


def _unread_model(source: Path) -> Any:
    """The model in a folder, of any format and size. Each matrix is read only when its `_values` are asked for."""
    checkpoint = open_checkpoint(source)
    if not checkpoint.weights:
        raise InputError(f"{source} holds no weights, and a seeded adapter is made from them.")
    return deferred_model(source, checkpoint, "bfloat16", "fused")


def _values(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.value() if isinstance(tensor, Deferred) else tensor


def _left_out_by_default(model: Any) -> set[str]:
    """The short names that peft refuses, or takes to mean the routed experts as well."""
    names = {_short_name(name) for name, _ in model.named_parameters()}
    left_out = set()
    if "A_log" in names:  # Mamba's fused kernel reads this layer's weight, and would pass an adapter by
        left_out.add("out_proj")
    if "down_proj" in names:
        left_out |= {*EXPERT_ROLES, "gate", "router"}
    return left_out


def _short_name(module_name: str) -> str:
    return module_name.rpartition(".")[2]


def _lora_matrices(linears: Mapping[str, Any], kind: _AdapterKind, dtype: Dtype, seed: int) -> dict[str, torch.Tensor]:
    random = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, module in linears.items():
        weight = _values(matrix_of(module)).float()
        outputs, inputs = weight.shape
        row_sizes = weight.square().mean(dim=1, keepdim=True).sqrt()
        up_sizes = ADAPTER_STRENGTH * row_sizes / kind.scale
        down = torch.randn(kind.rank, inputs, generator=random) / kind.rank**0.5
        up = torch.randn(outputs, kind.rank, generator=random) * up_sizes
        tensors[f"base_model.model.{name}.lora_A.weight"] = down.to(getattr(torch, dtype))
        tensors[f"base_model.model.{name}.lora_B.weight"] = up.to(getattr(torch, dtype))
    return tensors


def make_prompt_adapter(source: Path, out: Path) -> None:
    """Write a prompt-tuning adapter whose virtual tokens are each a blend of two real ones."""
    embeddings = _values(_unread_model(source).get_input_embeddings().weight)
    pairs = torch.randint(len(embeddings), (2, VIRTUAL_TOKENS), generator=torch.Generator().manual_seed(0))
    blends = embeddings[pairs].float().sum(dim=0) * _BLEND
    config = {"peft_type": "PROMPT_TUNING", "num_virtual_tokens": VIRTUAL_TOKENS}
    _save_adapter(out / "tuned_prompt", config, {"prompt_embeddings": blends})


def _save_adapter(folder: Path, config: dict[str, Any], tensors: dict[str, torch.Tensor]) -> None:
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"task_type": "CAUSAL_LM", **config}, indent=1))
    save_file(tensors, folder / "adapter_model.safetensors")
