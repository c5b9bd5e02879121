"""Converts a checkpoint to the case's precision, or quantizes it with ModelOpt."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from enginegate.modeling import INT4_GROUPS
from enginegate.modeling.linears import is_linear, matrix_of
from enginegate.modeling.loading import load_model, load_tokenizer, require_device
from enginegate.plan.settings import Settings

_RECIPES = {
    "fp8": "FP8_DEFAULT_CFG",
    "int8_wo": "INT8_WEIGHT_ONLY_CFG",
    "int8_sq": "INT8_SMOOTHQUANT_CFG",
    "int4_awq": "INT4_AWQ_CFG",
}


def make_checkpoint(source: Path, settings: Settings, device: str, calibration: Sequence[str], out: Path) -> None:
    tokenizer, model = load_tokenizer(source), load_model(source, settings.dtype)
    if settings.quantized:
        from modelopt.torch.export import export_hf_checkpoint

        quantize(model.to(require_device(device)), tokenizer, settings, calibration)
        with torch.inference_mode():
            export_hf_checkpoint(model, export_dir=out)
    else:
        model.save_pretrained(out)
    tokenizer.save_pretrained(out)
    del model
    torch.cuda.empty_cache()


def quantize(model: Any, tokenizer: Any, settings: Settings, calibration: Sequence[str]) -> None:
    """Turn the model into ModelOpt's calibrated simulation, in place."""
    import modelopt.torch.quantization as mtq

    if settings.quant:
        recipe = copy.deepcopy(getattr(mtq, _RECIPES[settings.quant]))
    else:
        recipe = {"quant_cfg": [{"quantizer_name": "*", "enable": False}], "algorithm": "max"}
    if settings.quant == "int4_awq":
        # The export refuses a partial group, which the default of 128 leaves in widths such as 576.
        widths = [matrix_of(module).shape[1] for module in model.modules() if is_linear(module)]
        group = next(size for size in INT4_GROUPS if all(width % size == 0 for width in widths))
        for rule in recipe["quant_cfg"]:
            if "block_sizes" in rule.get("cfg", {}):
                rule["cfg"]["block_sizes"][-1] = group
    if settings.kv_cache:
        recipe["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    # ModelOpt leaves the output layer alone, but does not know Pythia's name for it.
    recipe["quant_cfg"].append({"quantizer_name": "*embed_out*", "enable": False})

    def calibrate(model: Any) -> None:
        for text in calibration:
            model(torch.tensor([tokenizer.encode(text)], device=model.device), use_cache=False)

    with torch.no_grad():
        mtq.quantize(model, recipe, calibrate)
