"""Sets every name that the adapter can use against the installed TensorRT-LLM. `doctor` runs this in a worker."""

import inspect
import itertools
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from enginegate.backends.trtllm import loading, requests
from enginegate.backends.trtllm.calls import Call, resolve
from enginegate.backends.trtllm.line import Line, installed_line, runtime_of
from enginegate.backends.trtllm.spec import LAUNCHER, TrtllmSpec
from enginegate.contract import Adapter, Guide, Job, Request, Sampling
from enginegate.errors import SetupError
from enginegate.launch.mpirun import without_outer_job
from enginegate.plan.settings import Settings
from enginegate.plan.shape import Shape

_SHAPE = Shape(family="mixtral", layers=4, heads=8, kv_heads=8, hidden=512, intermediate=512, vocab=1024, experts=4)
_ADAPTER = Adapter("adapter", Path("ADAPTER"))
_VARIANTS: tuple[dict[str, Any], ...] = (
    {"tp": 2, "ep": 2, "embedding": "vocab", "context_fmha": "fp32_acc"},
    {"attention_plugin": False, "context_fmha": "off"},
    {"quant": "fp8", "kv_cache": "fp8"},
    {"runtime": "pytorch", "tp": 2, "ep": 2, "kv_cache": "fp8"},
)
REQUESTS = (
    Request((1,), 1, score_prompt=True, adapter=_ADAPTER, stop=("a",), stop_tokens=(1,)),
    Request((1,), 1, beams=2),
    Request((1,), 1, Sampling(temperature=1, repetition_penalty=2), logit_bias=((1, 1),), processor=print),
    *(Request((1,), 1, guide=Guide(kind, "a")) for kind in ("json", "schema", "regex", "grammar")),
)
"""Between them, these use every argument."""
# These take **kwargs and hand them on, so the names are checked where they end up.
_HANDED_ON = {
    "tensorrt_llm:LLM": "tensorrt_llm.llmapi.llm_args:TorchLlmArgs",
    "tensorrt_llm._tensorrt_engine:LLM": "tensorrt_llm.llmapi.llm_args:TrtLlmArgs",
    "tensorrt_llm.runtime:ModelRunner.generate": "tensorrt_llm.runtime:SamplingConfig",
}
_DEFINED_BY = {
    "tensorrt_llm.models:PretrainedModel.from_hugging_face": "tensorrt_llm.models:LLaMAForCausalLM.from_hugging_face"
}


def request_calls(job: Job, line: Line) -> Iterator[Call]:
    runtime = runtime_of(line, job.settings)
    for request in REQUESTS:
        if runtime == "runner":
            yield requests.runner_generate_call([request], [], (2,))
        else:
            sampling = requests.sampling_call(request, runtime, (2,), 1)
            yield requests.generate_call(request, [1], sampling, runtime, {_ADAPTER: 1}, stream=False)


def steps_used(line: Line) -> Iterator[Call | list[str]]:
    spec = TrtllmSpec(line=line)
    for variant in _VARIANTS:
        settings = Settings(dtype="float16", **variant)
        if not spec.unsupported(_SHAPE, settings):
            job = Job(
                source=Path("MODEL"),
                name="model",
                shape=_SHAPE,
                settings=settings,
                device="cuda",
                adapters=(_ADAPTER,),
                lora_targets=("q_proj", "gate_up_proj"),
                extras=spec.optional() - ({"prompt tuning"} if variant.get("runtime") else set()),
            )
            yield from itertools.chain(spec.steps(job), request_calls(job, line), [loading.conversion_call({})])
            if runtime_of(line, settings) == "engine":
                yield loading.llm_call(job.source, job.source, job, line, built=False)[0]


def differences() -> tuple[str, list[str]]:
    """A summary of what was checked, and each name that is missing."""
    line = installed_line() or "1.2"
    keywords: dict[str, set[str]] = {}
    flags: set[str] = set()
    for step in steps_used(line):
        for call in step.with_inner() if isinstance(step, Call) else ():
            keywords.setdefault(call.target, set()).update(call.arguments)
        if isinstance(step, list) and step[0] == "trtllm-build":
            flags.update(part for part in step if part.startswith("--"))
    problems = [problem for target, names in keywords.items() for problem in _unknown_keywords(target, names)]
    problems += _unknown_flags(flags) if flags else []
    problems += [f"{LAUNCHER} is not on PATH"] * (shutil.which(LAUNCHER) is None)
    count = sum(map(len, keywords.values()))
    return f"the {line} line: {len(keywords)} calls, {count} keywords and {len(flags)} build flags", problems


def _unknown_keywords(target: str, names: set[str]) -> list[str]:
    try:
        takers = [resolve(name) for name in (_DEFINED_BY.get(target, target), _HANDED_ON.get(target)) if name]
    except SetupError as error:
        return [str(error).splitlines()[0].partition("expects: ")[2]]
    accepted: set[str] = set()
    for taker in takers:
        parameters = inspect.signature(taker).parameters
        if target in _DEFINED_BY and any(p.kind == p.VAR_KEYWORD for p in parameters.values()):
            return []
        accepted |= {*parameters, *getattr(taker, "model_fields", ()), *getattr(taker, "__dataclass_fields__", ())}
    return [f"{target} takes no {name}" for name in sorted(names - accepted)]


def _unknown_flags(flags: set[str]) -> list[str]:
    if shutil.which("trtllm-build") is None:
        return ["trtllm-build is not on PATH"]
    command = ["trtllm-build", "--help"]
    said = subprocess.run(command, env=without_outer_job(os.environ), capture_output=True, text=True, check=False)
    return [f"trtllm-build has no {flag}" for flag in sorted(flags - set(re.findall(r"--\w+", said.stdout)))]
