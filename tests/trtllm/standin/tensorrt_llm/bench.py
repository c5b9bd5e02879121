"""trtllm-bench throughput. It holds its inputs to the recorded interface, runs no model, and invents its timings."""

import argparse
import json
import os
from pathlib import Path

import yaml

from tensorrt_llm.strict import INTERFACE, check, flag_parser


def main():
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        raise SystemExit("MPI_Init failed: this process is not part of the job that its environment names")
    command = flag_parser("trtllm-bench", INTERFACE["trtllm-bench"])
    command.add_argument("throughput", nargs=argparse.PARSER, choices=["throughput"])
    outer = command.parse_args()
    flags = vars(flag_parser("throughput", INTERFACE["trtllm-bench throughput"]).parse_args(outer.throughput[1:]))
    config = json.loads((Path(outer.model_path) / "config.json").read_text())
    if "auto_map" in config:
        raise SystemExit("the model's own code ran")
    on_engine = flags.get("backend") == "tensorrt"
    if on_engine:
        assert "max_seq_len" not in flags, "an engine's length is fixed when it is built"
        assert "build_config" in json.loads((Path(flags["engine_dir"]) / "config.json").read_text())
    options = yaml.safe_load(Path(flags["extra_llm_api_options"]).read_text())
    check("tensorrt_llm._tensorrt_engine.LLM" if on_engine else "tensorrt_llm.LLM", options | {"model": outer.model})
    check("tensorrt_llm.llmapi.KvCacheConfig", options["kv_cache_config"])
    print("dtype:", config.get("dtype") or config.get("torch_dtype"))
    rows = [json.loads(line) for line in Path(flags["dataset"]).read_text().splitlines()]
    assert len({row["task_id"] for row in rows}) == len(rows)
    assert all(type(token) is int for row in rows for token in row["input_ids"])
    length = sum(row["output_tokens"] for row in rows) / len(rows) - int(os.environ.get("STANDIN_ENDS_EARLY", 0))
    step = float(os.environ.get("STANDIN_STEP_MS", 2))
    report = {
        "request_info": {"num_requests": len(rows), "avg_output_length": length},
        "performance": {"system_output_throughput_tok_s": 1000 * flags["concurrency"] / step},
    }
    if flags.get("streaming"):
        report["streaming_metrics"] = {"avg_ttft_ms": 3 * step, "avg_tpot_ms": step}
    Path(flags["report_json"]).write_text(json.dumps(report))
