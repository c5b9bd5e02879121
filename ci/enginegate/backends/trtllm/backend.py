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


class TrtllmBackend(Backend):
    def build(self, stage: str, folder: Path, job: Job, out: Path) -> None:
        if stage == "checkpoints":
            make_checkpoint(folder, job.settings, job.device, job.calibration, out)
        elif stage == "trtllm-engines":
            _compile(folder, job, out)
        elif job.settings.quantized:
            calibration = scratch_folder()
            (calibration / "train.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in job.calibration))
            building.quantize_call(without_code(folder, job), job, calibration, out).run()
        else:
            _convert(without_code(folder, job), job, out)

    def load(self, folder: Path, job: Job) -> Engine:
        line = installed_line() or "1.2"
        if runtime_of(line, job.settings) == "runner":
            return RunnerEngine(folder, job)
        return LlmEngine(without_code(folder, job), without_code(job.source, job), job, line)


def _convert(source: Path, job: Job, out: Path) -> None:
    model_class = building.model_class_call(source, job).run()
    for rank in range(job.settings.ranks):
        load, save = building.convert_calls(source, job, rank, out)
        save.run(on=load.run(on=model_class))
        gc.collect()


def _compile(checkpoint: Path, job: Job, out: Path) -> None:
    scratch = scratch_folder()
    command, log = building.build_command(checkpoint, job, out, scratch / "timing.cache"), scratch / "build.log"
    if shutil.which(command[0]) is None:
        raise SetupError(f"{command[0]} is not on PATH. {INSTALL}")
    print(*command)
    with log.open("wb") as output:
        # It starts MPI itself, which would take this worker's variables for a job to join.
        environment = without_outer_job(os.environ)
        done = subprocess.run(command, env=environment, stdout=output, stderr=subprocess.STDOUT, check=False)
    print(log.read_text(errors="replace"))
    if done.returncode == 2 and "usage:" in tail(log, 400):
        raise SetupError(f"trtllm-build refused its flags. Run `enginegate doctor --backend trtllm`.\n{tail(log, 3)}")
    # With several workers it logs a rank's failure and can still exit 0.
    missing = [rank for rank in range(job.settings.ranks) if not (out / f"rank{rank}.engine").is_file()]
    if done.returncode or missing:
        raise CheckFailed(f"trtllm-build exited {done.returncode}, with no engine for ranks {missing}:\n{tail(log)}")
    built = Built.read(out)
    if built is None or (problems := built.against(job, ours=True).problems):
        found = "; ".join(problems) if built else "its config.json is not an engine's"
        raise CheckFailed(f"trtllm-build made another engine than was asked for: {found}.\n{tail(log)}")
    (out / RANKS_FILE).write_text(json.dumps(measure_ranks(checkpoint)))
