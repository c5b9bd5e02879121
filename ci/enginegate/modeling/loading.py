"""Loads transformers models and tokenizers, and refuses a checkpoint that lacks weights."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
import transformers.modeling_layers  # most of the start-up time, paid while the worker is still idle
from safetensors import SafetensorError
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from enginegate.contract import TRUST_VARIABLE, Chat, Prompt, Tokens
from enginegate.errors import InputError, SetupError
from enginegate.plan.clipping import clipped
from enginegate.plan.settings import Attention, Dtype

# TF32 would give a float32 model the noise of a float16 one.
torch.backends.cuda.matmul.allow_tf32 = False
torch.backends.cudnn.allow_tf32 = False
# cuDNN's attention plans each new shape for about 70 ms, and every step of a decode has a new one.
torch.backends.cuda.enable_cudnn_sdp(False)
transformers.utils.logging.disable_progress_bar()

_OPT_IN = (
    "loads only through Python code of its own. If you trust that code, set `trust_remote_code: true` for the "
    "model in models.yaml, or pass --trust-remote-code to `check`."
)
_FEWEST_TOKENS = 32
"""A tokenizer with fewer is taken as a sign that the folder has no tokenizer files."""
_LONGEST_GIST = 300


def require_device(kind: str) -> torch.device:
    if kind == "cuda" and not torch.cuda.is_available():
        raise SetupError(
            f"this machine has a GPU, but torch {torch.__version__} cannot use it. Install a CUDA build that suits "
            'the driver, or set CUDA_VISIBLE_DEVICES="" to run on the CPU.'
        )
    return torch.device(kind)


def try_device(kind: str) -> float:
    """Compute something on the device, to show that it works."""
    return float(torch.ones(2, device=require_device(kind)).sum())


def load_config(folder: Path) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=_trusted())
    except (OSError, ValueError, ImportError) as error:
        _name_the_opt_in(folder, error)
        raise InputError(f"{folder}: transformers cannot read config.json: {_gist(error)}") from None
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return config
    if not _own_class(config):
        raise InputError(f"{folder}: {config.model_type} is not a causal language model.")
    if not _trusted():
        raise InputError(f"{folder} {_OPT_IN}")
    return config


def load_model(
    folder: Path,
    dtype: Dtype,
    attention: Attention = "fused",
    *,
    weights: Mapping[str, torch.Tensor] | None = None,
    **options: Any,
) -> Any:
    """The model that `folder` configures, with that folder's weights unless others are given ({} for none)."""
    config = load_config(folder)
    if weights is not None:
        config.__dict__.pop("quantization_config", None)
    try:
        model, loaded = _model_class(folder, config).from_pretrained(
            folder if weights is None else None,
            config=config,
            state_dict=weights,
            dtype=getattr(torch, dtype),
            attn_implementation="eager" if attention == "eager" else None,
            output_loading_info=True,
            **options,
        )
    except SafetensorError as error:
        raise InputError(f"{folder}: a weights file is damaged ({error}). Download or save it again.") from None
    except RuntimeError as error:
        if "mismatch" not in str(error):
            raise
        raise InputError(f"{folder}: the weights do not have the shapes that config.json describes.") from None
    # transformers fills a missing weight with random values, and only logs it.
    missing = sorted(loaded["missing_keys"])
    if missing and weights != {}:
        raise InputError(f"{folder}: the checkpoint lacks {len(missing)} weights, such as {missing[0]}.")
    return model.eval().requires_grad_(False)


def load_tokenizer(folder: Path) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=_trusted())
    except Exception as error:  # each tokenizer format fails in its own way
        _name_the_opt_in(folder, error)
        raise InputError(f"{folder}: cannot load the tokenizer: {_gist(error)} Save it beside the weights.") from None
    if not tokenizer.encode("a word", add_special_tokens=False) or len(tokenizer) < _FEWEST_TOKENS:
        raise InputError(f"{folder} has no tokenizer files. Save the tokenizer beside the weights.")
    return tokenizer


def encode(tokenizer: Any, prompt: Prompt) -> Tokens:
    if isinstance(prompt, Chat):
        if not tokenizer.chat_template:
            raise InputError("the model has no chat template, so it cannot take a prompt of chat messages.")
        turns = [{"role": role, "content": content} for role, content in prompt.turns]
        text = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        return tuple(tokenizer.encode(text, add_special_tokens=False))
    return tuple(tokenizer.encode(prompt)) if isinstance(prompt, str) else prompt


def decode(tokenizer: Any, tokens: Tokens) -> str:
    return str(tokenizer.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False))


def end_tokens(folder: Path, config: Any) -> Tokens:
    """The tokens that end an output: those in generation_config.json, or else those in config.json."""
    ends = None
    if (folder / "generation_config.json").is_file():
        ends = transformers.GenerationConfig.from_pretrained(folder).eos_token_id
    if ends is None:
        ends = getattr(config, "eos_token_id", None)
    if ends is None:
        return ()
    return tuple(ends) if isinstance(ends, list) else (ends,)


def rope_limit(config: Any) -> int | None:
    """The length past which a scaled rotary embedding leaves the range that it was trained on."""
    if rope_kind(config) == "default":
        return None
    limit: int | None = _rope(config).get("original_max_position_embeddings")
    return limit or getattr(config, "original_max_position_embeddings", None)


def rope_kind(config: Any) -> str:
    """How the rotary embedding is scaled, by transformers' name for it."""
    rope = _rope(config)
    return str(rope.get("rope_type", rope.get("type", "default")))


def _rope(config: Any) -> Any:
    return getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}


def _trusted() -> bool:
    return bool(os.environ.get(TRUST_VARIABLE))


def _name_the_opt_in(folder: Path, error: Exception) -> None:
    """If the error came from not trusting the model's own code, raise one that says how to trust it."""
    if "trust_remote_code" in str(error) and not _trusted():
        raise InputError(f"{folder} {_OPT_IN}") from None


def _own_class(config: Any) -> str | None:
    """The name of the model's class in its own code, if it has such code."""
    auto_map = getattr(config, "auto_map", None) or {}
    name: str | None = auto_map.get("AutoModelForCausalLM")
    return name


def _model_class(folder: Path, config: Any) -> Any:
    name = _own_class(config)
    if not name or not _trusted():
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    try:
        own = get_class_from_dynamic_module(name, folder)
    except (OSError, ImportError) as error:
        raise InputError(f"{folder}: the model's own code does not load: {_gist(error)}") from None
    own.register_for_auto_class("AutoModelForCausalLM")  # so that a saved checkpoint takes the code along
    return own


def _gist(error: Exception) -> str:
    return clipped(" ".join(str(error).split()), _LONGEST_GIST)
