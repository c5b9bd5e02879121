"""Records one matrix as an outside library quantized it, with that library's own reading of it.

These libraries are not in our environments, so run this in one of their own:

    python tests/formats/record.py gptq MODEL WORK         # GPTQModel 7.6.0
    python tests/formats/record.py awq MODEL WORK          # AutoAWQ 0.2.9
    python tests/formats/record.py act_order MODEL WORK    # compressed-tensors 0.17.0, which still has act order

MODEL is a small Llama or Qwen3, and WORK receives the whole quantized copies.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

SAMPLES = Path(__file__).parent / "samples"
MATRIX = "model.layers.0.self_attn.k_proj"
README = (Path(__file__).parents[2] / "README.md").read_text()
TEXTS = [README[start : start + 1000] for start in range(0, 6000, 500)]


def keep(name, options, stored, values):
    folder = SAMPLES / name
    folder.mkdir(parents=True, exist_ok=True)
    options = {key: value for key, value in options.items() if key != "meta"}
    (folder / "config.json").write_text(json.dumps({"quantization_config": options}, indent=2) + "\n")
    save_file({key: one.contiguous() for key, one in stored.items() if MATRIX in key}, folder / "model.safetensors")
    save_file({"values": values.contiguous()}, folder / "reading.safetensors")


def keep_from(folder, values):
    options = json.loads((folder / "config.json").read_text())["quantization_config"]
    keep(folder.name, options, load_file(folder / "model.safetensors"), values)


def gptq(model, work):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    variants = {
        "gptq_desc_act": {"bits": 4, "group_size": 32, "sym": False, "desc_act": True, "act_group_aware": False},
        "gptq_v2": {"bits": 4, "group_size": 64, "sym": False, "format": "gptq_v2"},
        "gptq_8_bits": {"bits": 8, "group_size": -1, "act_group_aware": False},
    }
    for name, options in variants.items():
        quantizer = GPTQModel.load(str(model), QuantizeConfig(**options, offload_to_disk=False, device="cpu"))
        quantizer.quantize(TEXTS, batch_size=1)
        quantizer.save(str(work / name))
        loaded = GPTQModel.load(str(work / name), backend=BACKEND.TORCH, device="cpu", dtype=torch.float16)
        keep_from(work / name, loaded.model.get_submodule(MATRIX).dequantize_weight().T)


def awq(model, work):
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    quantizer = AutoAWQForCausalLM.from_pretrained(str(model), device_map="cpu", torch_dtype=torch.float32)
    options = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
    quantizer.quantize(tokenizer, quant_config=options, calib_data=TEXTS, max_calib_samples=4, max_calib_seq_len=512)
    quantizer.save_quantized(str(work / "awq"))
    tokenizer.save_pretrained(work / "awq")
    stored = load_file(work / "awq" / "model.safetensors")
    codes, zeros, scales = (stored[f"{MATRIX}.{name}"] for name in ("qweight", "qzeros", "scales"))
    keep_from(work / "awq", dequantize_gemm(codes, zeros, scales.float(), 4, 32).T)


def act_order(model, _):
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    weight = load_file(model / "model.safetensors")[f"{MATRIX}.weight"].float()
    rounding = QuantizationArgs(num_bits=4, group_size=32, symmetric=False, actorder="group")
    scheme = QuantizationScheme(targets=["Linear"], weights=rounding)
    order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))
    groups = weight[:, order].unflatten(1, (-1, 32))
    scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), rounding)
    tensors = {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}
    stored = PackedQuantizationCompressor.compress(tensors | {"weight_g_idx": order.argsort().int() // 32}, scheme)
    values = PackedQuantizationCompressor.decompress(stored, scheme)["weight"]
    options = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": scheme.model_dump(mode="json")},
    }
    keep("compressed_act_order", options, {f"{MATRIX}.{name}": one for name, one in stored.items()}, values)


if __name__ == "__main__":
    {"gptq": gptq, "awq": awq, "act_order": act_order}[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))
