"""Runs the build steps and loads the result. TensorRT-LLM is imported by the first call that names it."""

import gc
import json
import os
import shutil
import subprocess
from pathlib import Path

from enginegate.backends.base import Backend, Engine
from enginegate.backends.trtllm import building
from enginegate.backends.trtllm.built import RANKS_FILE, Built, measure_ranks
from enginegate.backends.trtllm.line import INSTALL, installed_line, runtime_of
from enginegate.backends.trtllm.llm import LlmEngine
from enginegate.backends.trtllm.runner import RunnerEngine
from enginegate.backends.trtllm.user_files import scratch_folder, without_code
from enginegate.contract import Job
from enginegate.errors import CheckFailed, SetupError
from enginegate.launch.mpirun import without_outer_job
from enginegate.launch.process.tree import tail
from enginegate.modeling.checkpoint import make_checkpoint

_USAGE_STATUS = 2
"""What trtllm-build exits with when it refuses its flags."""
_USAGE_LINES = 400
"""How far back in its log to look for the usage text that it then prints."""


class TrtllmBackend(Backend):
    """Runs the stages that `TrtllmSpec` plans, and loads the result on the runtime that the settings call for."""

    def build(self, stage: str, folder: Path, job: Job, out: Path) -> None:
        if stage == "checkpoints":
            make_checkpoint(folder, job.settings, job.device, job.calibration, out)
        elif stage == "trtllm-engines":
            _compile(folder, job, out)
        elif job.settings.quantized:
            _quantize(folder, job, out)
        else:
            _convert(without_code(folder, job), job, out)

    def load(self, folder: Path, job: Job) -> Engine:
        line = installed_line() or "1.2"
        if runtime_of(line, job.settings) == "runner":
            return RunnerEngine(folder, job)
        return LlmEngine(without_code(folder, job), without_code(job.source, job), job, line)


def _quantize(source: Path, job: Job, out: Path) -> None:
    calibration = scratch_folder()
    lines = [json.dumps({"text": text}) + "\n" for text in job.calibration]
    (calibration / "train.jsonl").write_text("".join(lines))
    building.quantize_call(without_code(source, job), job, calibration, out).run()


def _convert(source: Path, job: Job, out: Path) -> None:
    model_class = building.model_class_call(source, job).run()
    for rank in range(job.settings.ranks):
        load, save = building.convert_calls(source, job, rank, out)
        save.run(on=load.run(on=model_class))
        gc.collect()


def _compile(checkpoint: Path, job: Job, out: Path) -> None:
    """Run trtllm-build, and check that it made the engine that was asked for."""
    scratch = scratch_folder()
    command = building.build_command(checkpoint, job, out, scratch / "timing.cache")
    log = scratch / "build.log"
    if shutil.which(command[0]) is None:
        raise SetupError(f"{command[0]} is not on PATH. {INSTALL}")
    print(*command)
    with log.open("wb") as output:
        # It starts MPI itself, which would take this worker's variables for a job to join.
        environment = without_outer_job(os.environ)
        done = subprocess.run(command, env=environment, stdout=output, stderr=subprocess.STDOUT, check=False)
    print(log.read_text(errors="replace"))
    if done.returncode == _USAGE_STATUS and "usage:" in tail(log, _USAGE_LINES):
        raise SetupError(f"trtllm-build refused its flags. Run `enginegate doctor --backend trtllm`.\n{tail(log, 3)}")
    # With several workers it logs a rank's failure and can still exit 0.
    missing = [rank for rank in range(job.settings.ranks) if not (out / f"rank{rank}.engine").is_file()]
    if done.returncode or missing:
        raise CheckFailed(f"trtllm-build exited {done.returncode}, with no engine for ranks {missing}:\n{tail(log)}")
    built = Built.read(out)
    problems = built.against(job, ours=True).problems if built else ("its config.json is not an engine's",)
    if problems:
        found = "; ".join(problems)
        raise CheckFailed(f"trtllm-build made another engine than was asked for: {found}.\n{tail(log)}")
    (out / RANKS_FILE).write_text(json.dumps(measure_ranks(checkpoint)))
