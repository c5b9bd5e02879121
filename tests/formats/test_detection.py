"""Which format a folder is in, from its configuration alone."""

import json

import pytest

from enginegate.artifacts.formats import find_format, shipped_formats
from enginegate.errors import InputError

INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4}


def config(options):
    return {"config.json": {"quantization_config": options}}


def export(algorithm, **more):
    return {"hf_quant_config.json": {"quantization": {"quant_algo": algorithm, **more}}}


def compressed(weights, inputs=None, **more):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}}
    return {"quant_method": "compressed-tensors", "format": "naive-quantized", "config_groups": groups, **more}


def mixed(*algorithms):
    layers = {f"model.layers.{index}.mlp": {"quant_algo": one} for index, one in enumerate(algorithms)}
    return export("MIXED_PRECISION", quantized_layers=layers)


def holding(folder, files):
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (config(BLOCK_FP8), ("fp8", "fp8", None)),
        ({"config.json": {"text_config": {"quantization_config": BLOCK_FP8}}}, ("fp8", "fp8", None)),
        (export("fp8_pb_wo"), ("modelopt", "fp8", None)),
        (export(None, kv_cache_quant_algo="FP8"), ("modelopt", None, "fp8")),
        (export("NVFP4", kv_cache_quant_algo="NVFP4") | config(BLOCK_FP8), ("modelopt", "nvfp4", "nvfp4")),
        (export(None) | config(BLOCK_FP8), ("fp8", "fp8", None)),
        (mixed("FP8", "NVFP4"), ("modelopt", "mixed", None)),
        (mixed("FP8", "FP8_PB_WO"), ("modelopt", "fp8", None)),
        (config({"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_scheme": FP8}), ("modelopt", "fp8", "fp8")),
        (config({"quant_algo": "W4A16_NVFP4", "kv_cache_scheme": "FP8"}), ("modelopt", "nvfp4_wo", "fp8")),
        (config(compressed(FP8)), ("compressed", "fp8_wo", None)),
        (config(compressed(FP8, FP8, kv_cache_scheme=FP8, transform_config={})), ("compressed", "fp8", "fp8")),
        ({"config.json": {"compression_config": compressed(INT4)}}, ("compressed", "int4_awq", None)),
        (config({"quant_method": "mxfp4"}), ("mxfp4", "mxfp4", None)),
        (config({"quant_method": "gguf"}), ("gguf", "gguf", None)),
        ({"quant_config.json": {"w_bit": 4, "q_group_size": 128, "version": "GEMM"}}, ("awq", "int4_awq", None)),
        ({"quantize_config.json": {"bits": 8, "group_size": -1}}, ("gptq", "int8_wo", None)),
        (config(GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 8}, "-:.*o_proj": {}}}), ("gptq", "mixed", None)),
    ],
)
def test_a_format_is_found_without_the_weights(tmp_path, files, expected):
    found = find_format(holding(tmp_path, files))
    assert (found.reader, *shipped_formats(tmp_path)) == expected


@pytest.mark.parametrize("files", [{}, config(None), {"config.json": {"quantization": {"quant_algo": None}}}])
def test_a_plain_model_has_no_format(tmp_path, files):
    assert shipped_formats(holding(tmp_path, files)) == (None, None)


@pytest.mark.parametrize(
    ("files", "named"),
    [
        (config({"quant_method": "hqq"}), "the format hqq"),
        (config({"load_in_4bit": True}), "the format bitsandbytes"),
        (config({"bits": 4, "group_size": 64}), "the format mlx"),
        (config({"bits": 4, "other": 1}), "no quant_method"),
        (export("NVFP4_SVD"), "NVFP4_SVD"),
        (mixed("FP8", "IQ2_XS"), "IQ2_XS"),
        (export("FP8", kv_cache_quant_algo="NVFP4_AFFINE"), "KV cache in NVFP4_AFFINE"),
        (export("W4A16_AWQ", has_zero_point=True), "zero points"),
        (config(BLOCK_FP8 | {"fmt": "e5m2"}), "e5m2"),
        (config(BLOCK_FP8 | {"store_dtype": "mxfp4"}), "store_dtype"),
        ({"config.json": {"quantization_config": BLOCK_FP8, "expert_dtype": "fp4"}}, "experts in fp4"),
        (config(compressed(INT4, transform_config={"config_groups": {"R4": {}}})), "rotations"),
        (config(compressed(INT4, format="marlin-24")), "marlin-24"),
        (config(compressed(INT4, format="dense")), "layout dense"),
        (config(compressed(FP8, sparsity_config={"format": "sparse-24-bitmask"})), "sparse-24-bitmask"),
        (config(compressed(INT4 | {"num_bits": 3})), "int3 weights"),
        (config(compressed({}, {"symmetric": False})), "static, asymmetric int8"),
        (config(compressed(None, FP8)), "the attention of Linear"),
        (config(compressed(FP8, kv_cache_scheme=FP8 | {"strategy": "attn_head"})), "attn_head"),
        (config({"quant_method": "awq", "version": "gemv"}), "gemv"),
        (config(GPTQ | {"bits": 3}), "GPTQ in 3 bits"),
        (config(GPTQ | {"checkpoint_format": "marlin"}), "marlin"),
        (config(GPTQ | {"rotation": "hadamard"}), "rotation"),
        (config(GPTQ | {"pack_dtype": "int16"}), "int16"),
        (config(GPTQ | {"bits": "four"}), "option bits is not valid"),
        (config(BLOCK_FP8 | {"weight_block_size": [0, 128]}), "weight_block_size.0 is not valid"),
        (config(compressed(INT4, ignore=["re:("])), "ignore.0 is not valid"),
        (config("fp8"), "quantization_config should be a JSON object"),
    ],
)
def test_what_no_reader_knows_is_refused_by_name(tmp_path, files, named):
    with pytest.raises(InputError, match=named):
        shipped_formats(holding(tmp_path, files))


def test_check_refuses_it_before_any_work(cli, llama, edited):
    done = cli("check", edited(llama, quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True}))
    assert done.returncode == 2
    assert "the format bitsandbytes is not supported" in done.stderr
