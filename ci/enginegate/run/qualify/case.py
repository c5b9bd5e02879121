"""Makes the one case of `enginegate check` from its options."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from enginegate.artifacts.datasets import examples_of, read_prompts
from enginegate.artifacts.formats import shipped_formats
from enginegate.artifacts.model_files import adapter_config
from enginegate.artifacts.sources import locate, shape_of
from enginegate.backends import BackendSpec, refusal
from enginegate.backends.trtllm.user_files import settings_in
from enginegate.errors import InputError
from enginegate.plan.case import Case
from enginegate.plan.files import YamlFile
from enginegate.plan.planner import Plan
from enginegate.plan.records import parse, spelled
from enginegate.plan.schema import DEFAULT_TIMEOUT, Model, Task
from enginegate.plan.server import Server
from enginegate.plan.settings import Settings
from enginegate.run.options import CheckOptions, flag

_SETTINGS = ("dtype", "quant", "kv_cache", "tp", "pp", "beams")
_SERVER = ("url", "served_model", "dialect", "concurrency")


def plan_of(case: Case) -> Plan:
    """A plan whose one suite is this folder."""
    return Plan({case.suite: Path(__file__).parent}, [case])


def explain(plan: Plan, options: CheckOptions, backend: BackendSpec) -> None:
    """Add to the plan what the flags do not make plain: a note for the start, and what a pass will not show."""
    (case,) = plan.cases
    beams = case.settings.beams
    if options.beams is None and beams > 1:
        plan.notes.append(
            f"The id says beams{beams} because one check tries beam search with {beams} beams. --beams 1 drops it."
        )
    if _is_against_itself(case, backend):
        plan.notes.append(
            "This compares transformers with transformers, on the same weights in float32. A pass shows that the "
            "model loads and that enginegate works here, and little more."
        )
        plan.passed_over.append(
            "any engine or conversion of yours, since transformers was compared with itself. Name an engine with "
            "--backend, the original of a converted model with --reference, or a precision with --dtype or --quant"
        )


def _is_against_itself(case: Case, backend: BackendSpec) -> bool:
    """Whether the engine is the reference in all but its batching and its cache."""
    settings = case.settings
    changed = settings.dtype != "float32" or settings.quantized or settings.ranks > 1 or case.has_adapters
    return backend.name == "torch" and not (changed or case.reference or case.engine)


def make_case(options: CheckOptions, backend: BackendSpec) -> Case:
    """The case that the options describe. Every file and flag is checked here, before anything is built."""
    flags = _given(options, _SETTINGS)
    given = parse(Settings, flags, lambda keys: flag(str(keys[0]))).model_dump(include=set(flags))
    for folder in options.lora:
        adapter_config(folder)
    if options.prompts:
        read_prompts(options.prompts)
    tasks = _tasks(options)
    engine_options = _engine_options(options.engine_options)
    server = _server(options, backend)
    model = Model(source=options.model, trust_remote_code=options.trust_remote_code)
    reference = Model(source=options.reference or options.model, trust_remote_code=options.trust_remote_code)
    shape = shape_of(model)
    if reason := shape.impossible(Settings(**given)):
        raise InputError(f"{options.model}: {reason}. Choose another layout.")

    engine = _prebuilt(options, model)
    fixed = backend.settled(engine, engine_options)
    for name in given.keys() & fixed.keys():
        if given[name] != fixed[name]:
            origin = f"{engine} is already built, with" if engine else f"{options.engine_options} gives"
            raise InputError(f"{origin} {flag(name)} {fixed[name]}. Drop the flag.")
    settings = parse(Settings, backend.defaults(locate(model)) | given | fixed)
    if options.quality_budget is not None and not settings.quantized:
        raise InputError("--quality-budget limits what quantization may cost. Add --quant or --kv-cache, or drop it.")
    if any(shipped_formats(locate(reference))):
        raise InputError(f"{reference.source} is quantized. Name the model that it was made from with --reference.")

    name = re.sub(r"[^\w.-]+", "_", Path(options.model).resolve().name, flags=re.ASCII)
    case = Case(
        id=f"{name}-{settings.label()}",
        suite="check",
        model_name=name,
        model=model,
        shape=shape,
        settings=settings,
        tier=options.tier,
        timeout=options.timeout or DEFAULT_TIMEOUT,
        quality_budget=options.quality_budget,
        reference=reference if reference != model else None,
        engine=str(engine) if engine else None,
        options=engine_options,
        server=server,
        adapters=tuple(map(str, options.lora)),
        prompts=str(options.prompts) if options.prompts else None,
        tasks=tasks,
    )
    # To a backend, the user's adapters are as many as it would be given synthetic ones.
    if reason := refusal(backend, replace(case, settings=settings.replace(lora=len(options.lora)))):
        raise InputError(f"{options.model}: {reason}.")
    return case


def _given(options: CheckOptions, names: Sequence[str]) -> dict[str, Any]:
    return {name: getattr(options, name) for name in names if getattr(options, name) is not None}


def _tasks(options: CheckOptions) -> tuple[Task, ...]:
    if not options.task:
        if options.data or options.floor is not None:
            raise InputError("--data and --floor describe a task. Add --task summarization or --task exact_match.")
        return ()
    fields = {"kind": options.task, "data": options.data or "bundled", "floor": options.floor}
    task = parse(Task, fields, lambda keys: "--task" if keys[0] == "kind" else flag(str(keys[0])))
    examples_of(task)  # so that a bad file fails before any build
    return (task,)


def _engine_options(path: Path | None) -> dict[str, Any]:
    """The file that the user gives trtllm-serve. A backend that takes none refuses it later."""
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


def _server(options: CheckOptions, backend: BackendSpec) -> Server | None:
    given = _given(options, _SERVER)
    if not backend.uses_server:
        if given:
            raise InputError(f"{flag(next(iter(given)))} describes a server. Add --backend openai.")
        return None
    if "url" not in given:
        raise InputError(f"--backend {backend.name} needs the running server's --url, such as http://localhost:8000.")
    return parse(Server, given, lambda keys: flag(str(keys[0])) if keys else "--url")


def _prebuilt(options: CheckOptions, model: Model) -> Path | None:
    """The folder of an engine that is already built. A MODEL that ModelOpt has quantized is its own engine."""
    if options.engine:
        if not (options.engine / "config.json").is_file():
            raise InputError(f"--engine {options.engine}: no such folder, or it has no config.json.")
        return options.engine.resolve()
    folder = locate(model)
    return folder if any(shipped_formats(folder)) else None
