"""The streamed reference on large models with random weights, each time beside the limit that the hardware sets.

python benchmarks/streaming.py 8b|70b [--rehearse] [--keep DIR] [--steps STEP ...]

8b:  `check` of a Llama 3.1 8B shape with the `pr` probes: resident, and with --reference-memory 10.
70b: `check --record` of a Llama 70B shape in 4 bits with the `smoke` probes, and `judge` of that in 16 GB: with the
     checkpoint in the page cache, and then read from the disk.

It needs a GPU of 80 GB, and 17 or 41 GB of disk. Making the models is not timed. `--rehearse` shrinks them to run
anywhere. With `--keep`, `--steps` runs only some steps, and uses what earlier ones left.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from large_model import LLAMA_8B, make_model, write_tokenizer

from enginegate.artifacts.dimensions import read_shape
from enginegate.artifacts.miniatures import miniature_config
from enginegate.plan.machine import Machine, used_memory_gb

LLAMA_70B = LLAMA_8B | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
FLOAT32_OPERATIONS = 52e12
"""Each second, as measured on an H100."""
GROUP = 128
CODE_SPREAD = 2.5
"""The deviation of the random INT4 codes, which then use their whole range."""
ONE_PASS_CHECKS = ("-k", "not direction")
"""The direction check has passes of its own, which direction.py times."""
PASS = re.compile(r"streamed .* in ([\d.]+) s, for \d+ sequences: (\d+) tokens in float32")


@dataclass
class Measured:
    """One command."""

    exit_code: int = 0
    seconds: float = 0.0
    host_gb: float = 0.0
    """The peak of all its processes together, without the page cache."""
    gpu_gb: float = 0.0
    """The peak of the whole card, as the driver counts it."""
    stages: Counter = field(default_factory=Counter)
    outcomes: Counter = field(default_factory=Counter)
    passes: list[tuple[float, int]] = field(default_factory=list)
    """The seconds and the float32 tokens of each pass over the checkpoint."""


def measure(name: str, scratch: Path, *arguments: str) -> Measured:
    out = scratch / name
    gpus = Machine.detect().gpus
    measured = Measured()
    command = [sys.executable, "-m", "enginegate", *arguments, f"--out={out}"]
    started = time.monotonic()
    process = subprocess.Popen(command, env=os.environ | {"ENGINEGATE_CACHE": str(scratch / "store")})
    while process.poll() is None:
        measured.host_gb = max(measured.host_gb, host_gb(process.pid))
        measured.gpu_gb = max([measured.gpu_gb, *(used_memory_gb(gpu.uuid) for gpu in gpus)])
        time.sleep(0.2)
    measured.seconds = time.monotonic() - started
    measured.exit_code = process.returncode
    for check in json.loads((out / "summary.json").read_text())["cases"]:
        measured.stages.update(check.get("stages", {}))
        measured.outcomes[check["outcome"]] += 1
    for log in out.glob("logs/**/*reference*"):
        if log.is_file():
            measured.passes += [(float(seconds), int(tokens)) for seconds, tokens in PASS.findall(log.read_text())]
    stages = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in measured.stages.items())
    print(f"== {name}: exit {measured.exit_code}, {dict(measured.outcomes)}, {measured.seconds:.1f} s ({stages})")
    print(f"== {name}: at most {measured.host_gb:.1f} GB of host memory and {measured.gpu_gb:.1f} GB of the GPU")
    return measured


def host_gb(pid: int) -> float:
    kilobytes = 0
    with contextlib.suppress(psutil.Error):
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            with contextlib.suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                kilobytes += sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status)))
    return kilobytes * 1024 / 1e9


def print_limits(name: str, measured: Measured, model: Path, bytes_per_second: float) -> None:
    size = sum(file.stat().st_size for file in model.glob("*.safetensors"))
    passes = len(measured.passes)
    tokens = sum(tokens for _, tokens in measured.passes)
    shape = read_shape(model)
    multiplied = shape.parameters - 2 * shape.vocab * shape.hidden
    print(
        f"== {name}: {passes} passes took {sum(seconds for seconds, _ in measured.passes):.1f} s. Limits: "
        f"{passes * size / 1e9:.0f} GB at {bytes_per_second / 1e9:.1f} GB/s, {passes * size / bytes_per_second:.1f} s; "
        f"{tokens} tokens in float32, {2 * multiplied * tokens / FLOAT32_OPERATIONS:.1f} s",
        flush=True,
    )


def apart(function, *arguments):
    """Call it in a process of its own, which gives the GPU back."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def reading_speed(model: Path, files: int | None = None) -> float:
    """Bytes a second from the model's files to the device, with no computing."""
    import torch

    from enginegate.modeling.reference.reading import in_turn
    from enginegate.modeling.weights.stored import stored_parts

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    by_file = {}
    for part in stored_parts(model).values():
        by_file.setdefault(part.file, []).append(part)
    first, *groups = [*by_file.values(), *by_file.values()][: (files or len(by_file)) + 1]
    next(in_turn([first], device))  # starts the threads
    started = time.monotonic()
    count = sum(part.nbytes for held in in_turn(groups, device) for part in held)
    return count / (time.monotonic() - started)


def drop_from_page_cache(model: Path) -> None:
    os.sync()
    for file in model.glob("*.safetensors"):
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def write_int4_model(config: dict, out: Path) -> None:
    """A checkpoint in ModelOpt's W4A16 layout, with one file for each layer."""
    import torch
    import transformers
    from safetensors.torch import save_file

    write_tokenizer(config, out)
    settings = transformers.AutoConfig.for_model(**config, dtype="bfloat16")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(settings)
    settings.architectures = [type(model).__name__]
    settings.save_pretrained(out)
    recipe = {"quant_algo": "W4A16_AWQ", "group_size": GROUP, "exclude_modules": ["lm_head"]}
    (out / "hf_quant_config.json").write_text(json.dumps({"producer": {"name": "modelopt"}, "quantization": recipe}))

    def tensors_of(name: str, shape: torch.Size) -> dict:
        if len(shape) == 1:
            return {name: torch.ones(shape, dtype=torch.bfloat16)}
        rows, columns = shape
        if "layers" not in name:
            return {name: (torch.randn(shape) * (1 if "embed" in name else 2.5 / columns**0.5)).bfloat16()}
        gain = 0.25 if name.endswith(("o_proj.weight", "down_proj.weight")) else 1
        codes = (torch.randn(shape) * CODE_SPREAD).round().clamp(-7, 7).to(torch.int8).view(torch.uint8)
        scales = (0.8 + 0.4 * torch.rand(rows, columns // GROUP)) * gain / (CODE_SPREAD * columns**0.5)
        return {name: (codes[0::2] & 15) | (codes[1::2] << 4), f"{name}_scale": scales}

    by_file = {}
    for name, weight in model.named_parameters():
        by_file.setdefault(".".join(name.split(".")[:3]), []).append((name, weight.shape))
    torch.manual_seed(0)
    for number, weights in enumerate(by_file.values()):
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            tensors = {key: tensor.cpu() for one in weights for key, tensor in tensors_of(*one).items()}
        save_file(tensors, out / f"model-{number:03}.safetensors", {"format": "pt"})


def eight_billion(scratch: Path, steps: list[str], rehearse: bool) -> bool:
    model = scratch / "model"
    if "make" in steps:
        make_model(miniature_config("llama") | ({"vocab_size": 2048} if rehearse else LLAMA_8B), model)
    check = ["check", str(model), "--backend=torch", "--dtype=bfloat16", *ONE_PASS_CHECKS]
    check.append("--tier=smoke" if rehearse else "--require=gpu")
    resident = measure("resident", scratch, *check)
    streamed = measure("streamed", scratch, *check, f"--reference-memory={0.001 if rehearse else 10}")
    print_limits("streamed", streamed, model, apart(reading_speed, model))
    before, after = (one.stages["reference"] + one.stages["control"] for one in (resident, streamed))
    print(f"== reference and control: {before:.1f} s resident, {after:.1f} s streamed, {after / before:.2f} times")
    met = after <= 2 * before and streamed.host_gb < 12
    print(f"== within 2 times, and under 12 GB of host memory: {met}")
    return resident.exit_code == streamed.exit_code == 0 and bool(streamed.passes) and not resident.passes and met


def seventy_billion(scratch: Path, steps: list[str], rehearse: bool) -> bool:
    model = scratch / "model"
    recording = scratch / "recording.zip"
    if "make" in steps:
        apart(write_int4_model, miniature_config("llama") | ({"vocab_size": 2048} if rehearse else LLAMA_70B), model)
    if "record" in steps:
        flags = ["--backend=torch", "--dtype=bfloat16", "--tier=smoke", f"--record={recording}", *ONE_PASS_CHECKS]
        measure("record", scratch, "check", str(model), *flags)
    judge = ["judge", str(recording), *(["--reference-memory=0.001"] if rehearse else ["--reference-memory=14"])]
    results = []
    if "judge" in steps:
        speed = apart(reading_speed, model)  # which also fills the page cache
        measured = measure("judge", scratch, *judge)
        print_limits("judge", measured, model, speed)
        results.append(measured)
    if "cold" in steps:
        drop_from_page_cache(model)
        speed = apart(reading_speed, model, 4 if rehearse else 12)
        drop_from_page_cache(model)
        measured = measure("cold", scratch, *judge)
        print_limits("cold", measured, model, speed)
        results.append(measured)
    met = [one.seconds < 180 and one.gpu_gb <= 16 and one.host_gb <= 16 for one in results]
    print(f"== under 3 minutes, in 16 GB of the GPU and of the host: {met}")
    return all(met) and not any(one.exit_code for one in results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("size", choices=["8b", "70b"])
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--keep", type=Path, help="a folder for the model, the recording and the reports")
    every_step = ["make", "record", "judge", "cold"]
    parser.add_argument("--steps", nargs="+", choices=every_step, default=every_step)
    given = parser.parse_args()
    benchmark = eight_billion if given.size == "8b" else seventy_billion
    with contextlib.nullcontext(given.keep) if given.keep else tempfile.TemporaryDirectory() as folder:
        sys.exit(not benchmark(Path(folder).resolve(), given.steps, given.rehearse))
