"""Runs `trtllm-bench throughput` once and reads its report."""

import json
import math
import os
import shutil
import subprocess
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from enginegate.backends.trtllm.building import sequence_limit, token_limit
from enginegate.backends.trtllm.line import INSTALL, installed_line, runtime_of
from enginegate.backends.trtllm.user_files import in_dtype, scratch_folder, without_code
from enginegate.contract import Job, RankReport, Request
from enginegate.errors import CheckFailed, SetupError
from enginegate.launch.mpirun import without_outer_job

PROGRAM = "trtllm-bench"
_FIGURES = {
    "load time to first token": ("streaming_metrics", "avg_ttft_ms"),
    "load time per output token": ("streaming_metrics", "avg_tpot_ms"),
    "load throughput": ("performance", "system_output_throughput_tok_s"),
}


def run(folder: Path, job: Job, requests: Sequence[Request], clients: int) -> tuple[dict[str, float], RankReport]:
    if shutil.which(PROGRAM) is None:
        raise SetupError(f"{PROGRAM} is not on PATH. {INSTALL}")
    work = scratch_folder()
    rows = [{"task_id": n, "input_ids": r.prompt, "output_tokens": r.max_tokens} for n, r in enumerate(requests)]
    (work / "dataset.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    command = _command(folder, job, clients, work)
    print(*command, flush=True)
    last: deque[str] = deque(maxlen=30)
    # It starts MPI itself, which would take this worker's variables for a job to join.
    environment, pipes = without_outer_job(os.environ), subprocess.PIPE
    with subprocess.Popen(command, env=environment, cwd=work, stdout=pipes, stderr=subprocess.STDOUT) as process:
        for line in process.stdout or ():
            last.append(line.decode(errors="replace"))
            print(last[-1], end="", flush=True)  # a growing log is a sign of progress
    if process.returncode == 2 and "usage:" in "".join(last).lower():
        raise SetupError(f"{PROGRAM} refused its flags:\n{''.join(last)}")
    if process.returncode:
        raise RuntimeError(f"{PROGRAM} exited {process.returncode}:\n{''.join(last)}")
    # Asking torch for the GPU's name would put a CUDA context beside the next run.
    return read_report(work / "report.json", requests), RankReport(rank=0, device=job.device.upper())


def _command(folder: Path, job: Job, clients: int, work: Path) -> list[str]:
    settings = job.settings
    flags: dict[str, object] = {"dataset": work / "dataset.jsonl", "report_json": work / "report.json"}
    flags |= {"concurrency": clients, "warmup": 2 * clients, "beam_width": settings.beams}
    # Its warm-up draws from the data set, and would leave those prompts in a prefix cache.
    options: dict[str, Any] = {**job.options, "enable_chunked_prefill": bool(settings.prefill_chunk)}
    cache = options["kv_cache_config"] = (options.get("kv_cache_config") or {}) | {"enable_block_reuse": False}
    if runtime_of(installed_line() or "1.2", settings) == "pytorch":
        model, _ = in_dtype(folder, job)
        flags |= {"backend": "pytorch", "tp": settings.tp, "pp": settings.pp, "max_seq_len": sequence_limit(job)}
        # Without both, it would choose them itself from the GPU's size.
        flags |= {"max_batch_size": settings.max_batch_size, "max_num_tokens": token_limit(job)}
        flags |= {"ep": settings.ep} if settings.ep > 1 else {}
        options["dtype"], cache["dtype"] = settings.dtype, settings.kv_cache or "auto"
    else:
        model = job.source
        flags |= {"backend": "tensorrt", "engine_dir": folder}
        if settings.context_fmha == "fp32_acc":
            options["extended_runtime_perf_knob_config"] = {"enable_context_fmha_fp32_acc": True}
    (work / "options.yaml").write_text(json.dumps(options))
    flags["extra_llm_api_options"] = work / "options.yaml"
    # It trusts any model's own code. With --model_path, --model is only a label.
    places = ["--model", job.name, "--model_path", str(without_code(model, job)), "--workspace", str(work)]
    named = [part for name, value in flags.items() for part in (f"--{name}", str(value))]
    return [PROGRAM, *places, "throughput", "--streaming", *named]


def read_report(path: Path, requests: Sequence[Request]) -> dict[str, float]:
    try:
        report = json.loads(path.read_bytes())
        figures = {name: float(report[part][key]) for name, (part, key) in _FIGURES.items()}
        served, length = (float(report["request_info"][key]) for key in ("num_requests", "avg_output_length"))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SetupError(f"{PROGRAM} left no report in the form that enginegate expects: {error!r}") from None
    first = requests[0]
    if served != len(requests) or length not in (first.max_tokens, first.max_tokens * first.beams):
        asked = f"{len(requests)} requests for {first.max_tokens} tokens"
        raise CheckFailed(f"{PROGRAM} was given {asked}, and timed {served:g} with a mean of {length:g}.")
    if wrong := [name for name, value in figures.items() if not 0 < value < math.inf]:
        raise SetupError(f"{PROGRAM} reported {figures[wrong[0]]} as the {wrong[0]}.")
    return figures
