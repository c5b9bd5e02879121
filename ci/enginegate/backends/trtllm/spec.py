"""What the trtllm backend can do on each line, and which steps build its engines."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from enginegate.artifacts.model_files import read_json
from enginegate.backends.spec import BackendSpec, Stage
from enginegate.backends.torch.spec import TORCH, checkpoint_stage
from enginegate.backends.trtllm import building, limits, loading
from enginegate.backends.trtllm.built import Built
from enginegate.backends.trtllm.calls import Call
from enginegate.backends.trtllm.line import Line, installed_line, require_import, runtime_of
from enginegate.backends.trtllm.user_files import dtype_in, require_whole_contexts, settings_in
from enginegate.contract import Ability, Job
from enginegate.errors import InputError
from enginegate.plan.machine import Needs
from enginegate.plan.settings import Settings
from enginegate.plan.shape import Shape

LAUNCHER = "trtllm-llmapi-launch"
_CODE = (
    "enginegate.backends.trtllm.building",
    "enginegate.backends.trtllm.backend",
    "enginegate.backends.trtllm.user_files",
)
_CHECKPOINT_AXES = ("dtype", "quant", "kv_cache", "tp", "pp", "ep", "embedding")


@dataclass(frozen=True, kw_only=True)
class TrtllmSpec(BackendSpec):
    name: str = "trtllm"
    entry: str = "enginegate.backends.trtllm.backend:TrtllmBackend"
    line: Line = field(default_factory=lambda: installed_line() or "1.2")

    def require_installed(self) -> None:
        require_import()

    def diagnosis(self) -> str:
        return "enginegate.backends.trtllm.diagnosis:differences"

    def unsupported(self, shape: Shape, settings: Settings) -> str | None:
        return limits.unsupported(self.line, shape, settings)

    def needs(self, settings: Settings) -> Needs:
        return limits.needs(runtime_of(self.line, settings), settings)

    def lacks(self, job: Job) -> Mapping[Ability, str]:
        return limits.LACKS[runtime_of(self.line, job.settings)]

    def optional(self) -> frozenset[Ability]:
        return frozenset(("logits", "processors", "guides", "prompt tuning", "statistics"))

    def packages(self, settings: Settings) -> tuple[str, ...]:
        engines = [] if runtime_of(self.line, settings) == "pytorch" else ["tensorrt"]
        return ("tensorrt_llm", *engines, *TORCH.packages(settings))

    def stages(self, job: Job) -> Sequence[Stage]:
        settings = job.settings
        if runtime_of(self.line, settings) == "pytorch":
            # An FP8 cache alone is a switch at load time, with scales of 1.
            return [checkpoint_stage(settings)] if settings.quant else []
        checkpoint = Stage(
            kind="trtllm-checkpoints",
            inputs={name: getattr(settings, name) for name in _CHECKPOINT_AXES},
            code=_CODE,
            calibrates=settings.quantized,
            spoils_worker=settings.kv_cache is not None,  # quantize_and_export edits ModelOpt's shared recipe
            tied_to_gpu=settings.quantized,
        )
        engine = Stage(
            kind="trtllm-engines",
            inputs=building.build_flags(job),
            code=_CODE,
            holds_adapters=True,
            tied_to_gpu=True,
            gpus=settings.build_workers,
        )
        return [checkpoint, engine]

    def driver(self, job: Job) -> tuple[str, ...] | None:
        return None if runtime_of(self.line, job.settings) == "runner" else (LAUNCHER,)

    def reloads(self) -> bool:
        # shutdown() can return before the GPU is free, and the launcher's ranks serve one LLM.
        return False

    def mixes_beam_widths(self, settings: Settings) -> bool:
        return runtime_of(self.line, settings) != "pytorch"

    def steps(self, job: Job) -> list[Call | list[str]]:
        """Every call and command from the model's folder to a loaded engine."""
        settings, runtime = job.settings, runtime_of(self.line, job.settings)
        checkpoint, engine = Path("CHECKPOINT"), Path("ENGINE")
        launch = [
            "mpirun",
            "-n",
            str(settings.ranks),
            *(self.driver(job) or ()),
            "python",
            "-m",
            "enginegate.launch.rank",
        ]
        if runtime == "pytorch":
            model = checkpoint if self.stages(job) else job.source
            return [launch, loading.llm_call(model, job.source, job, self.line, built=False)[0]]
        steps: list[Call | list[str]] = []
        if settings.quantized:
            steps.append(building.quantize_call(job.source, job, Path("CALIBRATION"), checkpoint))
        else:
            steps.append(building.model_class_call(job.source, job))
            for rank in range(settings.ranks):
                steps += building.convert_calls(job.source, job, rank, checkpoint)
        steps += [building.build_command(checkpoint, job, engine, Path("TIMING_CACHE")), launch]
        if runtime == "runner":
            return [*steps, *(loading.runner_call(engine, job, rank) for rank in range(settings.ranks))]
        return [*steps, loading.llm_call(engine, job.source, job, self.line, built=True)[0]]

    def commands(self, job: Job) -> Sequence[str]:
        exports = runtime_of(self.line, job.settings) == "pytorch" and job.settings.quant
        lines = [repr(step) if isinstance(step, Call) else shlex.join(step) for step in self.steps(job)]
        return [*(TORCH.commands(job)[:1] if exports else ()), *lines]

    def defaults(self, model: Path) -> dict[str, Any]:
        return {"dtype": "bfloat16" if dtype_in(read_json(model / "config.json")) == "bfloat16" else "float16"}

    def settled(self, engine: Path | None, options: Mapping[str, Any]) -> dict[str, Any]:
        settings, built = settings_in(options), Built.read(engine) if engine else None
        wants_engine = built is not None or options.get("backend") in ("tensorrt", "trt")
        if wants_engine and self.line != "1.2":
            raise InputError(
                f"TensorRT-LLM {self.line} runs no TensorRT engines or checkpoints. See docs/upgrading.md."
            )
        if built:
            require_whole_contexts((built.model.get("mapping") or {}).get("cp_size"), str(engine))
            return settings | built.settings()
        exported = {name: value for name, value in super().settled(engine, {}).items() if value}
        if self.line == "1.2" and not wants_engine and (engine or options):
            settings["runtime"] = "pytorch"  # as trtllm-serve would choose
        return exported | settings
