"""`enginegate check`"""

import re
import shlex
from argparse import Namespace
from pathlib import Path
from typing import Any

from enginegate.artifacts.datasets import examples_of, read_prompts
from enginegate.artifacts.model_files import adapter_config, exported_formats
from enginegate.artifacts.sources import locate, shape_of
from enginegate.backends import BackendSpec, choose_backend
from enginegate.backends.trtllm.user_files import settings_in
from enginegate.errors import ExitCode, InputError
from enginegate.plan.case import Case
from enginegate.plan.files import YamlFile
from enginegate.plan.machine import Machine
from enginegate.plan.planner import Plan
from enginegate.plan.records import parse, spelled
from enginegate.plan.schema import DEFAULT_TIMEOUT, Model, Task
from enginegate.plan.server import Server
from enginegate.plan.settings import Settings
from enginegate.run.runner import execute

_SETTINGS = ("dtype", "quant", "kv_cache", "tp", "pp", "beams")
_SERVER = ("url", "served_model", "dialect", "concurrency")
_REPEATED = (
    "reference",
    *_SETTINGS,
    "engine",
    "engine_options",
    *_SERVER,
    "tier",
    "prompts",
    "task",
    "data",
    "floor",
    "quality_budget",
    "timeout",
    "reference_memory",
)


def main(arguments: Namespace) -> ExitCode:
    backend = choose_backend(arguments.backend)
    backend.require_installed()
    case = make_case(arguments, backend)
    command = ["enginegate", "check", arguments.model, "--backend", backend.name]
    for name in _REPEATED:
        command += [_flag(name), str(value)] if (value := getattr(arguments, name)) is not None else []
    command += [part for folder in arguments.lora for part in ("--lora", str(folder))]
    command += ["--share-gpu"] * arguments.share_gpu + ["--trust-remote-code"] * arguments.trust_remote_code
    return execute(
        plan_of(case),
        backend,
        Machine.detect(),
        arguments,
        lambda _: shlex.join(command),
        arguments.keyword,
        verbose=True,
    )


def plan_of(case: Case) -> Plan:
    return Plan({case.suite: Path(__file__).parents[1] / "run" / "qualify"}, [case])


def make_case(arguments: Namespace, backend: BackendSpec) -> Case:
    flags = {name: value for name in _SETTINGS if (value := getattr(arguments, name)) is not None}
    given = parse(Settings, flags, lambda keys: _flag(str(keys[0]))).model_dump(include=set(flags))
    for folder in arguments.lora:
        adapter_config(folder)
    if arguments.prompts:
        read_prompts(arguments.prompts)
    tasks, options, server = _tasks(arguments), _options(arguments.engine_options), _server(arguments, backend)
    model, reference = (
        Model(source=source, trust_remote_code=arguments.trust_remote_code)
        for source in (arguments.model, arguments.reference or arguments.model)
    )
    shape = shape_of(model)
    if reason := shape.impossible(Settings(**given)):
        raise InputError(f"{arguments.model}: {reason}. Choose another layout.")

    engine = _prebuilt(arguments, model)
    fixed = backend.settled(engine, options)
    for name in given.keys() & fixed.keys():
        if given[name] != fixed[name]:
            origin = f"{engine} is already built, with" if engine else f"{arguments.engine_options} gives"
            raise InputError(f"{origin} {_flag(name)} {fixed[name]}. Drop the flag.")
    settings = parse(Settings, backend.defaults(locate(model)) | given | fixed)
    if any(exported_formats(locate(reference))):
        raise InputError(f"{reference.source} is quantized. Name the model that it was made from with --reference.")
    if reason := backend.unsupported(shape, settings.replace(lora=len(arguments.lora))):
        raise InputError(f"{arguments.model}: {reason}.")

    name = re.sub(r"[^\w.-]+", "_", Path(arguments.model).resolve().name, flags=re.ASCII)
    return Case(
        id=f"{name}-{settings.label()}",
        suite="check",
        model_name=name,
        model=model,
        shape=shape,
        settings=settings,
        tier=arguments.tier,
        timeout=arguments.timeout or DEFAULT_TIMEOUT,
        quality_budget=arguments.quality_budget,
        reference=reference if reference != model else None,
        engine=str(engine) if engine else None,
        options=options,
        server=server,
        adapters=tuple(map(str, arguments.lora)),
        prompts=str(arguments.prompts) if arguments.prompts else None,
        tasks=tasks,
    )


def _tasks(arguments: Namespace) -> tuple[Task, ...]:
    if not arguments.task:
        if arguments.data or arguments.floor:
            raise InputError("--data and --floor describe a task. Add --task summarization or --task exact_match.")
        return ()
    fields = {"kind": arguments.task, "data": arguments.data or "bundled", "floor": arguments.floor}
    task = parse(Task, fields, lambda keys: "--task" if keys[0] == "kind" else _flag(str(keys[0])))
    examples_of(task)  # so that a bad file fails before any build
    return (task,)


def _options(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    file = YamlFile.read(path)
    if not isinstance(file.data, dict) or not all(isinstance(key, str) for key in file.data):
        raise file.error((), "expected a mapping of option names to values, as trtllm-serve takes")
    for name, value in file.data.items():
        if name != spelled(name):
            raise file.error((name,), f"the engine takes option names exactly. Write '{spelled(name)}'.")
        try:
            parse(Settings, settings_in({name: value}), lambda _: "")
        except InputError as error:
            raise file.error((name,), str(error).removeprefix("--engine-options: ")) from None
    if file.data.get("dtype") not in (None, "auto"):
        return file.data | {"dtype": Settings(dtype=file.data["dtype"]).dtype}
    return file.data


def _server(arguments: Namespace, backend: BackendSpec) -> Server | None:
    given = {name: value for name in _SERVER if (value := getattr(arguments, name)) is not None}
    if backend.name != "openai":
        if given:
            raise InputError(f"{_flag(next(iter(given)))} describes a server. Add --backend openai.")
        return None
    if "url" not in given:
        raise InputError("--backend openai needs the running server's --url, such as http://localhost:8000.")
    return parse(Server, given, lambda keys: _flag(str(keys[0])) if keys else "--url")


def _prebuilt(arguments: Namespace, model: Model) -> Path | None:
    """A MODEL that ModelOpt has already quantized is its own engine."""
    if arguments.engine:
        if not (arguments.engine / "config.json").is_file():
            raise InputError(f"--engine {arguments.engine}: no such folder, or it has no config.json.")
        return Path(arguments.engine).resolve()
    folder = locate(model)
    return folder if any(exported_formats(folder)) else None


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
