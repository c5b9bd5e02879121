"""Loads transformers models and tokenizers, and refuses a checkpoint that lacks weights."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
import transformers.modeling_layers  # most of the start-up time, paid while the worker is still idle
from safetensors import SafetensorError
from torch import nn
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
_MULTIMODAL_MAPPINGS = ("MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING", "MODEL_FOR_MULTIMODAL_LM_MAPPING")
"""transformers' tables of the models that write text and read more than text. Older releases lack the second."""
_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "model_max_length", "seq_length", "context_length")
"""transformers gives most families' context the first name, whatever config.json calls it."""
_NOT_CAUSAL = ("cpmant", "prophetnet", "xlnet")
"""transformers lists these as causal, but they predict one thing step by step and another in one pass."""
_DRAFT_HEADS = ("mtp", "nextn")
"""Parts of the names of layers that predict further tokens for speculation."""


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
    """The whole model's configuration. The sizes of its language model are in `get_text_config()`."""
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=_trusted())
    except (OSError, ValueError, ImportError) as error:
        _name_the_opt_in(folder, error)
        raise InputError(f"{folder}: transformers cannot read config.json: {_gist(error)}") from None
    if _stock_class(config):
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
        _drop_quantization(config)
    model_class = _model_class(folder, config)
    if model_class.config_class is type(config.get_text_config()):
        config = config.get_text_config()
    try:
        model, loaded = model_class.from_pretrained(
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


def blank_model(config: Any) -> Any:
    """A model of one of transformers' own families, with the weights that it starts training from."""
    return _stock_class(config)._from_config(config)


def text_layers(model: Any) -> dict[str, nn.Module]:
    """The decoder layers that this model holds, by module name. Those of towers and of draft heads are left out."""
    text = model.config.get_text_config()
    stacks = list(_stacks(model, "", model.config))
    # A model's own code may build its decoder from the outer configuration.
    owner = text if any(type(config) is type(text) for _, _, config in stacks) else model.config
    count = getattr(text, "num_hidden_layers", None)
    layers = {}
    for name, stack, config in stacks:
        if type(config) is not type(owner) or any(part in name for part in _DRAFT_HEADS):
            continue
        for index, layer in enumerate(list(stack)[:count]):
            # A list of plain projections is no stack of layers, and a pipeline stage has stubs for those it lacks.
            if list(layer.children()):
                layers[f"{name}.{index}"] = layer
    return layers


def text_modules(model: Any) -> dict[str, nn.Module]:
    """Every module of the decoder layers, by its name in the model."""
    layers = text_layers(model)
    return {name: module for prefix, layer in layers.items() for name, module in layer.named_modules(prefix=prefix)}


def _stacks(module: nn.Module, path: str, config: Any) -> Iterator[tuple[str, nn.ModuleList, Any]]:
    """Each outermost list of modules, with its name and the configuration of the innermost model that holds it."""
    if isinstance(module, nn.ModuleList):
        yield path, module, config
        return
    own = vars(module).get("config")
    if isinstance(own, transformers.PretrainedConfig):
        config = own
    for name, child in module.named_children():
        yield from _stacks(child, f"{path}.{name}" if path else name, config)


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
        ends = getattr(config.get_text_config(), "eos_token_id", None)
    if ends is None:
        return ()
    return tuple(ends) if isinstance(ends, list) else (ends,)


def context_length(config: Any) -> int | None:
    """The most positions that the model takes. A state-space model, for one, may name no limit."""
    text = config.get_text_config()
    lengths = (getattr(text, name, None) for name in _CONTEXT_NAMES)
    return next((length for length in lengths if isinstance(length, int) and length > 0), None)


def rope_limits(config: Any) -> list[int]:
    """The lengths past which a scaled rotary embedding leaves the range that it was trained on, shortest first."""
    shared = getattr(config.get_text_config(), "original_max_position_embeddings", None)
    limits = {rope.get("original_max_position_embeddings") or shared for rope in _scaled_ropes(config)}
    return sorted(filter(None, limits))


def rope_limit(config: Any) -> int | None:
    """The first of the `rope_limits`."""
    return min(rope_limits(config), default=None)


def rope_kind(config: Any) -> str:
    """How the rotary embedding is scaled, by transformers' name for it. It is enough that one type of layer is."""
    return next(map(_kind_of, _scaled_ropes(config)), "default")


def _scaled_ropes(config: Any) -> list[Mapping[str, Any]]:
    """The parameters of each scaled rotary embedding. Some models have one for each type of layer."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or getattr(text, "rope_scaling", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, Mapping)]
    return [one for one in by_layer_type or [rope] if _kind_of(one) != "default"]


def _kind_of(rope: Mapping[str, Any]) -> str:
    return str(rope.get("rope_type", rope.get("type", "default")))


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


def _stock_class(config: Any) -> Any:
    """transformers' class for this configuration, or None if it has none that continues text.

    Where there are several, it is the one that the checkpoint was saved from, since adapters and quantization
    configurations name modules as that class does.
    """
    if config.model_type in _NOT_CAUSAL:
        return None
    names = ["MODEL_FOR_CAUSAL_LM_MAPPING"]
    if not config.is_encoder_decoder:
        names = [*_MULTIMODAL_MAPPINGS, *names]
    mappings = [getattr(transformers, name, {}) for name in names]
    classes = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    saved_from = [one for one in classes if one.__name__ in (config.architectures or ())]
    return next(iter(saved_from + classes), None)


def _drop_quantization(config: Any) -> None:
    vars(config).pop("quantization_config", None)
    for value in vars(config).values():
        if isinstance(value, transformers.PretrainedConfig):
            _drop_quantization(value)


def _model_class(folder: Path, config: Any) -> Any:
    name = _own_class(config)
    if not name or not _trusted():
        return _stock_class(config)
    try:
        own = get_class_from_dynamic_module(name, folder)
    except (OSError, ImportError) as error:
        raise InputError(f"{folder}: the model's own code does not load: {_gist(error)}") from None
    own.register_for_auto_class("AutoModelForCausalLM")  # so that a saved checkpoint takes the code along
    return own


def _gist(error: Exception) -> str:
    return clipped(" ".join(str(error).split()), _LONGEST_GIST)
