"""Each reader against its format's own library, and on tensors that are not what the configuration says."""

import json
import sys
from pathlib import Path

import pytest
import torch
import transformers
from compressed_tensors.quantization import QuantizationArgs, dequantize
from safetensors.torch import load_file

from enginegate.artifacts.formats import shipped_formats
from enginegate.errors import InputError, SetupError
from enginegate.launch.blame import OurLimit
from enginegate.modeling.export import Grid
from enginegate.modeling.weights import compressed, open_checkpoint

from .writers import VARIANTS

SAMPLES = Path(__file__).parent / "samples"
DOWN = "model.layers.1.mlp.down_proj"
HALF_STEPS = {torch.float32: 0, torch.float16: 2**-11, torch.bfloat16: 2**-8}
"""The share by which a library's reading may differ, if it rounds its result to this type."""
MODELOPT = [name for name in VARIANTS if name.startswith("modelopt")]


def marked(names):
    """ModelOpt takes some seconds to import."""
    return [pytest.param(name, marks=[pytest.mark.integration] if name in MODELOPT else []) for name in names]


def quantized(folder):
    """Each quantized tensor's name, its values, and its description or that of its first expert."""
    found = []
    for name, entry in open_checkpoint(folder).weights.items():
        if isinstance(entry, tuple) and entry[0].grid:
            found.append((name, torch.stack([expert.values() for expert in entry]), entry[0]))
        elif not isinstance(entry, tuple) and entry.grid:
            found.append((name, entry.values(), entry))
    assert found
    return found


@pytest.mark.parametrize("variant", marked(VARIANTS))
def test_the_values_are_as_near_the_original_as_their_grid_allows(written, variant):
    folder, original = written(variant)
    assert shipped_formats(folder)[0] == VARIANTS[variant][2]
    originals = load_file(original / "model.safetensors")
    checkpoint = open_checkpoint(folder)
    assert checkpoint.weights.keys() == originals.keys()
    for name, values, weight in quantized(folder):
        source = originals[name].float()
        assert (values.dtype, values.shape, weight.shape) == (torch.float32, source.shape, source.shape[-2:])
        if variant.endswith("awq"):  # these have moved factors between the matrices
            assert checkpoint.rescales == "rows and columns"
            continue
        if source.ndim == 3:
            source, values = source[0].T, values[0].T
        ratio = (values - source).norm() / (weight.grid.nearest(source) - source).norm()
        assert 0.7 < ratio < 1.4, name


@pytest.mark.parametrize("sample", ["awq", "gptq_desc_act", "gptq_v2", "gptq_8_bits", "compressed_act_order"])
def test_a_matrix_is_read_as_the_library_that_wrote_it_reads_it(sample):
    """record.py made these."""
    ((_, ours, _),) = quantized(SAMPLES / sample)
    theirs = load_file(SAMPLES / sample / "reading.safetensors")["values"]
    torch.testing.assert_close(ours, theirs.float(), atol=0, rtol=HALF_STEPS[theirs.dtype])


COMPRESSED = [name for name, (family, *_) in VARIANTS.items() if name.startswith("compressed") and family == "llama"]
COMPRESSED.remove("compressed_mixed")  # transformers 5.23 gives every layer the first group's layout
ROUNDED_BY_TRANSFORMERS = ("compressed_nvfp4", "compressed_nvfp4a16")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("variant", [*COMPRESSED, "block_fp8", "block_fp8_ue8m0", "static_fp8", "mxfp4"])
def test_a_checkpoint_is_read_as_transformers_loads_it(written, variant):
    folder, _ = written(variant)
    if variant in COMPRESSED:
        options = transformers.CompressedTensorsConfig(dequantize=True)
    elif variant == "mxfp4":
        options = transformers.Mxfp4Config(dequantize=True)
    else:
        options = transformers.FineGrainedFP8Config(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, quantization_config=options)
    for name, ours, _ in quantized(folder):
        step = HALF_STEPS[torch.bfloat16 if variant in ROUNDED_BY_TRANSFORMERS else torch.float32]
        torch.testing.assert_close(ours, model.get_parameter(name).float(), atol=0, rtol=step)


def test_partial_blocks_are_read_as_compressed_tensors_reads_them(written):
    folder, _ = written("block_fp8_ragged")
    stored = load_file(folder / "model.safetensors")
    blocks = QuantizationArgs(type="float", strategy="block", block_structure=[96, 96])
    for name, ours, _ in quantized(folder):
        assert ours.shape[0] % 96 and ours.shape[1] % 96
        assert torch.equal(ours, dequantize(stored[name], stored[f"{name}_scale_inv"], args=blocks))


@pytest.mark.integration
@pytest.mark.parametrize("variant", [name for name in MODELOPT if "mxfp" not in name and "block" not in name])
def test_what_we_decode_ourselves_is_what_modelopts_tensors_give(written, variant):
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    folder, _ = written(variant)
    stored = load_file(folder / "model.safetensors")
    for name, ours, weight in quantized(folder):
        prefix = f"{name}_weight" if ours.ndim == 3 else name
        codes, scale = stored[name], stored[f"{prefix}_scale"]
        if ours.ndim == 3:
            ours, codes = ours.mT, codes.mT.contiguous()
        if weight.grid.number_format == "nvfp4":
            options = {"double_scale": stored[f"{prefix}_scale_2"], "block_sizes": {-1: weight.grid.columns}}
            scale = scale.mT if ours.ndim == 3 else scale
            theirs = NVFP4QTensor(ours.shape, torch.float32, codes).dequantize(scale=scale, **options)
        else:
            scale = scale.reshape(*ours.shape[:-2], -1, 1) if scale.numel() > 1 else scale
            theirs = FP8QTensor(ours.shape, torch.float32, codes).dequantize(scale=scale)
        assert torch.equal(ours, theirs), name


ROUNDING = {
    "block_fp8": (Grid("fp8", 1, 128), False),
    "block_fp8_ue8m0": (Grid("mxfp8", 1, 128), False),
    "static_fp8": (Grid("fp8"), True),
    "compressed_fp8": (Grid("fp8"), True),
    "compressed_fp8_block": (Grid("fp8", 1, 128), False),
    "compressed_w8a8": (Grid("int8", 1), False),
    "compressed_nvfp4": (Grid("nvfp4"), True),
    "compressed_mixed": (Grid("fp8", 1), False),
    "compressed_nvfp4a16": None,
    "awq": None,
    "modelopt_block_fp8": (Grid("fp8", 1, 128), False),
    "modelopt_mixed": (Grid("nvfp4"), True),
    "modelopt_w4a8_nvfp4": (Grid("fp8"), True),
    "modelopt_w4a16_nvfp4": None,
}


@pytest.mark.parametrize("variant", marked(ROUNDING))
def test_a_layer_says_how_its_inputs_are_rounded(written, variant):
    inputs = open_checkpoint(written(variant)[0]).weights[f"{DOWN}.weight"].inputs
    assert (inputs and (inputs.grid, inputs.scale is not None)) == ROUNDING[variant]


def test_the_two_libraries_conventions_for_nvfp4s_input_scale_give_one_range(written):
    scales = [
        open_checkpoint(written(variant)[0]).weights[f"{DOWN}.weight"].inputs.read_scale()
        for variant in ("compressed_nvfp4", "compressed_fp8")
    ]
    assert float(scales[0] * 6 * 448) == pytest.approx(float(scales[1] * 448))


def test_the_scales_of_the_cache_are_read_for_each_layer(written):
    folder, _ = written("compressed_fp8")
    stored = load_file(folder / "model.safetensors")
    expected = {
        layer: tuple(stored[f"model.layers.{layer}.self_attn.{side}_scale"][0] for side in "kv") for layer in range(4)
    }
    assert (shipped_formats(folder)[1], open_checkpoint(folder).kv_scales) == ("fp8", expected)


def changed(suffix, change):
    return lambda tensors: tensors.update({f"{DOWN}.{suffix}": change(tensors[f"{DOWN}.{suffix}"]).contiguous()})


def without(suffix):
    return lambda tensors: tensors.pop(f"{DOWN}.{suffix}")


@pytest.mark.parametrize(
    ("variant", "edit", "message"),
    [
        ("block_fp8", changed("weight_scale_inv", torch.t), "should have 2 by 4 scales"),
        ("block_fp8", changed("weight", lambda codes: codes.float().to(torch.float8_e5m2)), "in FP8 .E4M3."),
        ("static_fp8", without("activation_scale"), "lacks its input scale"),
        ("compressed_fp8", without("input_scale"), "lacks its input scale"),
        ("compressed_nvfp4", without("weight_global_scale"), "lacks its global scale"),
        ("compressed_w4a16_zeros", without("weight_zero_point"), "lacks its zeros"),
        ("compressed_w4a16", changed("weight_shape", lambda shape: shape * 2), "should hold 1024 columns"),
        ("awq", changed("qweight", torch.t), "not in AWQ's GEMM layout"),
        ("gptq", changed("g_idx", lambda groups: groups[:100]), "each of its 512 inputs a group"),
        ("gptq", changed("g_idx", lambda groups: groups + 1), "outside its 4 groups"),
    ],
)
def test_tensors_that_contradict_the_configuration_are_bad_input(written, edited, variant, edit, message):
    with pytest.raises(InputError, match=f"{DOWN}.*{message}"):
        open_checkpoint(edited(written(variant)[0], edit))


def test_a_quantized_layer_that_the_configuration_ignores_is_bad_input(written, edited):
    folder, _ = written("compressed_w4a16")
    options = json.loads((folder / "config.json").read_text())["quantization_config"]
    with pytest.raises(InputError, match="`ignore` lists it"):
        open_checkpoint(edited(folder, quantization_config=options | {"ignore": [DOWN]}))


@pytest.mark.parametrize("variant", ["block_fp8", "awq", "compressed_w4a16"])
def test_an_unknown_tensor_of_a_quantized_layer_is_never_passed_over(written, edited, variant):
    folder = edited(written(variant)[0], lambda tensors: tensors.update({f"{DOWN}.rotation.weight": torch.eye(4)}))
    with pytest.raises(OurLimit, match=f"{DOWN}.rotation.weight"):
        open_checkpoint(folder)


def test_a_missing_library_names_its_extra(written, monkeypatch):
    folder, _ = written("compressed_w4a16")
    compressed._library_arguments.cache_clear()
    monkeypatch.setitem(sys.modules, "compressed_tensors.quantization", None)
    with pytest.raises(SetupError, match="Install the compressed-tensors extra"):
        open_checkpoint(folder)
