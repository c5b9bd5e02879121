"""Writes a miniature in each format. Each writer takes the original's folder and a new one.

compressed-tensors and ModelOpt write their own formats. The others need a GPU or an environment of their own, so their
layouts are repeated here, and test_readers.py holds the readers to those libraries in other ways.
"""

import copy
import json
import re
import shutil
import warnings
from functools import partial
from unittest import mock

import torch
from compressed_tensors import compressors, quantization
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

from enginegate.artifacts import bundled
from enginegate.modeling.export import FP8, Grid
from enginegate.modeling.loading import load_model, load_tokenizer

MATRIX = re.compile(r".*\.layers\.\d+\..*(_proj|_proj_with_mqa)\.weight")


def rewrite(source, out, options, convert):
    """`convert` takes a module's name and its matrix, and gives the tensors to store, by their last names."""
    tensors = load_file(source / "model.safetensors")
    for name in list(filter(MATRIX.fullmatch, tensors)):
        module = name.removesuffix(".weight")
        tensors |= {f"{module}.{role}": one for role, one in convert(module, tensors.pop(name).float()).items()}
    save(source, out, options, tensors)


def save(source, out, options, tensors):
    shutil.copytree(source, out)
    save_file({name: one.contiguous() for name, one in tensors.items()}, out / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    (out / "config.json").write_text(json.dumps(config | {"quantization_config": options}))


def calibrate(source, model):
    tokenizer = load_tokenizer(source)
    with torch.no_grad():
        for passage in bundled.passages()[::3]:
            model(torch.tensor([tokenizer.encode(passage)[:64]]), use_cache=False)


def largest_values(source):
    """The largest input and output of each linear layer, with some room to spare."""
    model, seen = load_model(source, "float32"), {}

    def note(name, _, inputs, output):
        largest = 1.5 * torch.stack([inputs[0].abs().max(), output.abs().max()])
        seen[name] = torch.maximum(seen.get(name, largest), largest)

    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(partial(note, name))
    calibrate(source, model)
    return seen


def blocks_of(matrix, rows, columns):
    """Shaped (row of blocks, row, column of blocks, column), with zeros to fill the last blocks."""
    rows, columns = rows or matrix.shape[0], columns or matrix.shape[1]
    padded = torch.nn.functional.pad(matrix, (0, -matrix.shape[1] % columns, 0, -matrix.shape[0] % rows))
    return padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))


def block_fp8(source, out, block=(128, 128), exponents=False):
    def convert(_, matrix):
        blocks = blocks_of(matrix, *block)
        scales = blocks.abs().amax((1, 3)) / 448
        if exponents:
            scales = scales.log2().ceil().exp2()
        codes = (blocks / scales[:, None, :, None]).flatten(2).flatten(0, 1)[: matrix.shape[0], : matrix.shape[1]]
        return {"weight": codes.to(FP8), "weight_scale_inv": scales.to(torch.float8_e8m0fnu) if exponents else scales}

    options = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}
    rewrite(source, out, options | ({"scale_fmt": "ue8m0"} if exponents else {}), convert)


def static_fp8(source, out):
    seen = largest_values(source)

    def convert(module, matrix):
        scale = matrix.abs().max() / 448
        return {
            "weight": (matrix / scale).to(FP8),
            "weight_scale_inv": scale,
            "activation_scale": seen[module][0] / 448,
        }

    rewrite(source, out, {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}, convert)


def mxfp4(source, out):
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        blocks = tensors.pop(name).float().transpose(1, 2).unflatten(2, (-1, 32))
        exponents = (blocks.abs().amax(3) / 6).log2().ceil()
        values = Grid("mxfp4", 1, 32).nearest(blocks) / exponents.exp2()[..., None]
        tensors[f"{name}_blocks"] = compressors.pack_fp4_to_uint8(values.flatten(0, 2)).view(*exponents.shape, 16)
        tensors[f"{name}_scales"] = (exponents + 127).to(torch.uint8)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    save(source, out, {"quant_method": "mxfp4", "modules_to_not_convert": skipped}, tensors)


def integers(matrix, group):
    """Codes of 4 bits, zero points and scales, each with a row for each output."""
    groups = matrix.unflatten(1, (-1, group))
    scales = ((groups.amax(2) - groups.amin(2)) / 15).half()
    zeros = (-groups.amin(2) / scales).round()
    codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, 15)
    return codes.flatten(1).long(), zeros.long(), scales


def words(codes, order=range(8)):
    return (codes.unflatten(1, (-1, 8))[..., list(order)] << torch.arange(0, 32, 4)).sum(2).int()


def awq(source, out):
    """With factors moved from each norm into the matrices after it, and from up_proj into down_proj, as AWQ does."""
    tensors = load_file(source / "model.safetensors")
    for layer in [name.removesuffix("mlp.up_proj.weight") for name in tensors if name.endswith("mlp.up_proj.weight")]:
        for giver, takers in [
            ("input_layernorm", ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")),
            ("post_attention_layernorm", ("mlp.gate_proj", "mlp.up_proj")),
            ("mlp.up_proj", ("mlp.down_proj",)),
        ]:
            given = tensors[f"{layer}{giver}.weight"]
            factors = torch.linspace(0.8, 2, len(given))
            given.div_(factors if given.ndim == 1 else factors[:, None])
            for taker in takers:
                tensors[f"{layer}{taker}.weight"].mul_(factors)
    rescaled = out.with_name(f"{out.name}_rescaled")
    save(source, rescaled, None, tensors)

    def convert(_, matrix):
        codes, zeros, scales = integers(matrix, 128)
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        return {"qweight": words(codes.T, order), "qzeros": words(zeros.T, order), "scales": scales.T}

    options = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
    rewrite(rescaled, out, options, convert)


def gptq(source, out):
    def convert(_, matrix):
        order = torch.randperm(matrix.shape[1], generator=torch.Generator().manual_seed(0))
        codes, zeros, scales = integers(matrix[:, order], 128)
        return {
            "qweight": words(codes[:, order.argsort()]).T,
            "qzeros": words(zeros.T - 1),
            "scales": scales.T,
            "g_idx": order.argsort().int() // 128,
        }

    rewrite(
        source, out, {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True, "sym": False}, convert
    )


def compressed(source, out, presets, ignore=(), kv_cache=False):
    """`presets` maps targets, the most particular first, to the library's names for its schemes."""
    schemes = {target: quantization.preset_name_to_scheme(preset, [target]) for target, preset in presets.items()}
    for scheme in schemes.values():
        scheme.format = infer_module_format(torch.nn.Linear, scheme)
    inputs = [scheme.input_activations for scheme in schemes.values()]
    seen = largest_values(source) if kv_cache or any(one and one.dynamic is not True for one in inputs) else {}

    def matches(target, module):
        return target == "Linear" or re.match(target.removeprefix("re:"), module)

    def convert(module, matrix):
        if any(matches(target, module) for target in ignore):
            return {"weight": matrix}
        scheme = next(scheme for target, scheme in schemes.items() if matches(target, module))
        tensors = {"weight": matrix} | _weight_scales(matrix, scheme.weights)
        if scheme.input_activations and scheme.input_activations.dynamic is not True:
            largest = seen[module][0]
            if scheme.input_activations.dynamic:
                tensors["input_global_scale"] = generate_gparam(-largest, largest)
            else:
                tensors["input_scale"] = calculate_qparams(-largest, largest, scheme.input_activations)[0]
        return compressors.BaseCompressor.get_value_from_registry(scheme.format.value).compress(tensors, scheme)

    groups = {f"group_{index}": scheme.model_dump(mode="json") for index, scheme in enumerate(schemes.values())}
    layouts = {group["format"] for group in groups.values()}
    options = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": ["lm_head", r"re:.*\.mlp\.gate$", *ignore],
        "kv_cache_scheme": {"num_bits": 8, "type": "float", "strategy": "tensor"} if kv_cache else None,
    }
    rewrite(source, out, options, convert)
    if kv_cache:
        tensors = load_file(out / "model.safetensors")
        for module in [name for name in seen if name.endswith(("k_proj", "v_proj"))]:
            tensors[module.replace("_proj", "_scale")] = seen[module][1:] / 448
        save_file({name: one.clone() for name, one in tensors.items()}, out / "model.safetensors", {"format": "pt"})


def _weight_scales(matrix, rounding):
    block = rounding.block_structure or (0 if rounding.strategy == "tensor" else 1, rounding.group_size or 0)
    blocks = blocks_of(matrix, *block)
    whole = generate_gparam(matrix.min(), matrix.max()) if rounding.strategy == "tensor_group" else None
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), rounding, whole)
    if rounding.strategy == "tensor":
        scales, zeros = scales[0], zeros[0]
    tensors = {"weight_scale": scales, "weight_zero_point": zeros}
    return tensors if whole is None else tensors | {"weight_global_scale": whole}


def modelopt(source, out, recipe, mlp=None, kv_cache=None):
    """The arguments are ModelOpt's names for its recipes. `mlp` gives the MLPs another than the rest."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    rules = copy.deepcopy(getattr(mtq, f"{recipe}_CFG"))
    if mlp:
        for rule in getattr(mtq, f"{mlp}_CFG")["quant_cfg"]:
            if rule["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
                rules["quant_cfg"].append({"enable": True, **rule, "quantizer_name": f"*mlp{rule['quantizer_name']}"})
    if kv_cache:
        rules["quant_cfg"] += getattr(mtq, f"{kv_cache}_CFG")["quant_cfg"]
    model = load_model(source, "float32")
    # AWQ's search rounds to NVFP4, which ModelOpt can do only on a GPU. The export is all its own.
    on_the_cpu = mock.patch.object(
        mtq.tensor_quant, "_dynamic_block_quantize_forward", lambda values, *_: Grid("nvfp4").nearest(values)
    )
    with warnings.catch_warnings(), on_the_cpu:
        warnings.simplefilter("ignore")
        mtq.quantize(model, rules, partial(calibrate, source))
        with torch.inference_mode():
            export_hf_checkpoint(model, export_dir=out)
    load_tokenizer(source).save_pretrained(out)


def _compressed(preset, **options):
    return partial(compressed, presets={"Linear": preset}, **options)


def _modelopt(recipe, **options):
    return partial(modelopt, recipe=recipe, **options)


VARIANTS = {
    "block_fp8": ("llama", block_fp8, "fp8"),
    "block_fp8_ragged": ("llama", partial(block_fp8, block=(96, 96)), "fp8"),
    "block_fp8_ue8m0": ("llama", partial(block_fp8, exponents=True), "fp8"),
    "block_fp8_deepseek": ("deepseek_v3", block_fp8, "fp8"),
    "static_fp8": ("llama", static_fp8, "fp8"),
    "mxfp4": ("gpt_oss", mxfp4, "mxfp4"),
    "awq": ("llama", awq, "int4_awq"),
    "gptq": ("llama", gptq, "int4_awq"),
    "gptq_experts": ("qwen3_moe", gptq, "int4_awq"),
    "compressed_fp8": ("llama", _compressed("FP8", kv_cache=True), "fp8"),
    "compressed_fp8_dynamic": ("llama", _compressed("FP8_DYNAMIC"), "fp8"),
    "compressed_fp8_block": ("llama", _compressed("FP8_BLOCK"), "fp8"),
    "compressed_w8a8": ("llama", _compressed("W8A8"), "int8_sq"),
    "compressed_w8a16": ("llama", _compressed("W8A16"), "int8_wo"),
    "compressed_w4a16": ("llama", _compressed("W4A16"), "int4_awq"),
    "compressed_w4a16_zeros": ("llama", _compressed("W4A16_ASYM"), "int4_awq"),
    "compressed_w4a16_experts": ("qwen3_moe", _compressed("W4A16"), "int4_awq"),
    "compressed_w4a8": ("llama", _compressed("W4A8"), "w4a8_awq"),
    "compressed_nvfp4": ("llama", _compressed("NVFP4"), "nvfp4"),
    "compressed_nvfp4a16": ("llama", _compressed("NVFP4A16"), "nvfp4_wo"),
    "compressed_mxfp4": ("llama", _compressed("MXFP4A16"), "mxfp4"),
    "compressed_mxfp8": ("llama", _compressed("MXFP8"), "fp8"),
    "compressed_mixed": (
        "llama",
        partial(compressed, presets={"re:.*down_proj": "FP8_DYNAMIC", "Linear": "W4A16"}, ignore=["re:.*o_proj"]),
        "mixed",
    ),
    "modelopt_fp8_per_token": ("llama", _modelopt("FP8_PER_CHANNEL_PER_TOKEN"), "fp8"),
    "modelopt_block_fp8": ("llama", _modelopt("FP8_2D_BLOCKWISE_WEIGHT_ONLY"), "fp8"),
    "modelopt_mxfp8": ("llama", _modelopt("MXFP8_DEFAULT"), "fp8"),
    "modelopt_mxfp4": ("llama", _modelopt("MXFP4_DEFAULT"), "mxfp4"),
    "modelopt_w4a8_mxfp4": ("llama", _modelopt("W4A8_MXFP4_FP8"), "mxfp4"),
    "modelopt_nvfp4": ("llama", _modelopt("NVFP4_DEFAULT", kv_cache="NVFP4_KV"), "nvfp4"),
    "modelopt_nvfp4_awq": ("llama", _modelopt("NVFP4_AWQ_LITE"), "nvfp4"),
    "modelopt_w4a8_nvfp4": ("llama", _modelopt("W4A8_NVFP4_FP8"), "nvfp4"),
    "modelopt_w4a16_nvfp4": ("llama", _modelopt("W4A16_NVFP4"), "nvfp4_wo"),
    "modelopt_mixed": ("llama", _modelopt("FP8_DEFAULT", mlp="NVFP4_DEFAULT"), "mixed"),
    "modelopt_fused_fp8": ("gpt_oss", _modelopt("FP8_DEFAULT"), "fp8"),
    "modelopt_fused_per_token": ("gpt_oss", _modelopt("FP8_PER_CHANNEL_PER_TOKEN"), "fp8"),
    "modelopt_fused_nvfp4": ("gpt_oss", _modelopt("NVFP4_DEFAULT"), "nvfp4"),
    "modelopt_fused_mxfp4": ("gpt_oss", _modelopt("MXFP4_MLP_WEIGHT_ONLY"), "mxfp4"),
}
"""The family of each variant's miniature, its writer and its class."""
