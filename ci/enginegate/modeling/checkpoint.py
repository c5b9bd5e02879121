"""Converts a checkpoint to the case's precision, or quantizes it with ModelOpt."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers.utils import deprecation

from enginegate.errors import SetupError, Unsupported
from enginegate.modeling import INT4_GROUPS
from enginegate.modeling.experts import unfuse_experts
from enginegate.modeling.export import int4_group
from enginegate.modeling.linears import is_linear, matrix_of
from enginegate.modeling.loading import load_model, load_tokenizer, require_device
from enginegate.modeling.tensors import fast_half_precision
from enginegate.plan.settings import Settings

_RECIPES = {
    "fp8": "FP8_DEFAULT_CFG",
    "int8_wo": "INT8_WEIGHT_ONLY_CFG",
    "int8_sq": "INT8_SMOOTHQUANT_CFG",
    "int4_awq": "INT4_AWQ_CFG",
    "w4a8_awq": "W4A8_AWQ_BETA_CFG",
    "nvfp4": "NVFP4_DEFAULT_CFG",
}


def make_checkpoint(source: Path, settings: Settings, device: str, calibration: Sequence[str], out: Path) -> None:
    """Write the model into `out` as the settings ask for it, with its tokenizer."""
    tokenizer = load_tokenizer(source)
    model = load_model(source, settings.dtype)
    if settings.quantized:
        quantize(model.to(require_device(device)), tokenizer, settings, calibration)
        _export(model, settings, out)
    else:
        model.save_pretrained(out)
    tokenizer.save_pretrained(out)
    del model
    torch.cuda.empty_cache()


def quantize(model: Any, tokenizer: Any, settings: Settings, calibration: Sequence[str]) -> None:
    """Turn the model into ModelOpt's calibrated simulation, in place."""
    import modelopt.torch.quantization as mtq

    try:
        # ModelOpt only warns when this fails, and then leaves attention and experts unquantized.
        import modelopt.torch.quantization.plugins.huggingface as plugin
    except ImportError as error:
        raise SetupError(
            f"ModelOpt's support for transformers does not load ({error}). Install {error.name}; transformers 5.5 "
            "needs triton even on a CPU."
        ) from None
    if not hasattr(plugin, "register_fused_experts_on_the_fly"):
        unfuse_experts(model)
    _undecorate_attention(model)
    recipe = _recipe(mtq, model, settings)

    def calibrate(model: Any) -> None:
        for text in calibration:
            model(torch.tensor([tokenizer.encode(text)], device=model.device), use_cache=False)

    with torch.no_grad(), fast_half_precision(model.dtype, model.device):
        mtq.quantize(model, recipe, calibrate)


def _undecorate_attention(model: Any) -> None:
    """Take transformers' deprecation decorator off each attention class's `forward`.

    ModelOpt 0.37 rebuilds an older attention class from its source, and fails on some whose `forward` is decorated.
    The decorator that transformers 4.57 puts there only accepts an argument's former name, which we never use.
    """
    classes = {type(module) for module in model.modules() if type(module).__name__.endswith("Attention")}
    for attention in classes:
        if inspect.getfile(attention.forward) == deprecation.__file__:
            attention.forward = attention.forward.__wrapped__


def _export(model: Any, settings: Settings, out: Path) -> None:
    from modelopt.torch.export import export_hf_checkpoint

    try:
        with torch.inference_mode():
            export_hf_checkpoint(model, export_dir=out)
    except NotImplementedError as error:
        case = f"a {model.config.model_type} model as {settings.label()}"
        raise Unsupported(f"this version of ModelOpt cannot export {case} ({str(error).strip()}).") from None


def _recipe(mtq: Any, model: Any, settings: Settings) -> dict[str, Any]:
    """ModelOpt's configuration for these settings.

    Up to 0.42 at least, ModelOpt maps patterns to rules. By 0.49 it lists rules that each name their pattern.
    """
    listed = isinstance(mtq.FP8_KV_CFG["quant_cfg"], list)
    recipe: dict[str, Any] = {"quant_cfg": [] if listed else {}, "algorithm": "max"}

    def disable(pattern: str) -> None:
        if listed:
            recipe["quant_cfg"].append({"quantizer_name": pattern, "enable": False})
        else:
            recipe["quant_cfg"][pattern] = {"enable": False}

    if not settings.quant:
        disable("*" if listed else "default")
    elif hasattr(mtq, _RECIPES[settings.quant]):
        recipe = copy.deepcopy(getattr(mtq, _RECIPES[settings.quant]))
    else:
        raise Unsupported(f"this version of ModelOpt has no {settings.quant} recipe. Install a newer one.")
    if settings.quant in ("int4_awq", "w4a8_awq"):
        _fit_int4_group(recipe, model)
    if settings.kv_cache and listed:
        recipe["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    elif settings.kv_cache:
        recipe["quant_cfg"] |= mtq.FP8_KV_CFG["quant_cfg"]
    # ModelOpt leaves the output layer alone, but does not know Pythia's name for it.
    disable("*embed_out*")
    return recipe


def _fit_int4_group(recipe: dict[str, Any], model: Any) -> None:
    # The export refuses a partial group, which the default of 128 leaves in widths such as 576.
    widths = [matrix_of(module).shape[1] for module in model.modules() if is_linear(module)]
    group = int4_group(widths)
    if group is None:
        raise Unsupported(f"INT4 needs layer widths that are multiples of {INT4_GROUPS[-1]}")
    for sizes_by_axis in _block_sizes(recipe):
        sizes_by_axis[-1] = group


def _block_sizes(node: Any) -> Iterator[dict[Any, Any]]:
    """Every `block_sizes` in a recipe, however deep."""
    if isinstance(node, list):
        for child in node:
            yield from _block_sizes(child)
    elif isinstance(node, dict) and "block_sizes" in node:
        yield node["block_sizes"]
    elif isinstance(node, dict):
        for child in node.values():
            yield from _block_sizes(child)
