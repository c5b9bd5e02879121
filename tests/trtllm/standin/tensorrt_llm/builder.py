"""trtllm-build, with its silent rewrites."""

import json
import os
from pathlib import Path

from tensorrt_llm.strict import INTERFACE, flag_parser

_DEFAULTS = {
    "max_batch_size": 2048,
    "max_input_len": 1024,
    "max_seq_len": 1024,
    "max_num_tokens": 8192,
    "max_beam_width": 1,
    "max_prompt_embedding_table_size": 0,
    "gather_context_logits": False,
    "kv_cache_type": "paged",
}
_PLUGINS = {
    "gpt_attention_plugin": "auto",
    "gemm_plugin": "disable",
    "lora_plugin": "disable",
    "context_fmha": "enable",
    "use_paged_context_fmha": "enable",
    "remove_input_padding": "enable",
}


def parser():
    return flag_parser("trtllm-build", INTERFACE["trtllm-build"])


def main():
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        raise SystemExit("MPI_Init failed: this process is not part of the job that its environment names")
    flags = vars(parser().parse_args())
    Path(flags.get("output_timing_cache", "model.cache")).touch()
    build(flags)


def build(flags):
    checkpoint, out = Path(flags["checkpoint_dir"]), Path(flags["output_dir"])
    model = json.loads((checkpoint / "config.json").read_text())
    config = {name: flags.get(name, default) for name, default in _DEFAULTS.items()}
    words = {"disable": None, "enable": True}
    plugins = {name: words.get(value := flags.get(name, default), value) for name, default in _PLUGINS.items()}
    plugins["paged_kv_cache"] = config["kv_cache_type"] == "paged"
    formats = model["quantization"]
    if os.environ.get("STANDIN_HAS_NO_FMHA"):
        print("[W] context FMHA is not supported here; disabling it")
        plugins["context_fmha"] = False
    if not plugins["context_fmha"] or (formats["kv_cache_quant_algo"] and formats["quant_algo"] != "FP8"):
        plugins["use_paged_context_fmha"] = False
    most = config["max_batch_size"] * config["max_seq_len"]
    config["max_num_tokens"] = min(config["max_num_tokens"], most) if plugins["remove_input_padding"] else most
    config["max_input_len"] = min(config["max_input_len"], config["max_seq_len"])
    config |= {"kv_cache_type": config["kv_cache_type"].upper(), "plugin_config": plugins}
    out.mkdir(exist_ok=True)
    for rank in range(model["mapping"]["world_size"]):
        (out / f"rank{rank}.engine").write_bytes((checkpoint / f"rank{rank}.safetensors").read_bytes())
    (out / "config.json").write_text(json.dumps({"version": "1.2", "pretrained_config": model, "build_config": config}))
