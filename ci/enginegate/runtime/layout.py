"""How an engine is loaded, split and launched."""

import tempfile
from pathlib import Path

from enginegate.gates.verdict import Finding, Verdict
from enginegate.harness.engine import EngineHandle
from enginegate.harness.remote import engine_worker
from enginegate.plan.machine import Gpu, Machine
from enginegate.plan.placement import WEIGHT_SHARE_OF_MEMORY, smallest_tp
from enginegate.plan.settings import DTYPE_BYTES
from enginegate.runtime.common import completions_of, conclude, differ, judged, send, short_requests

_JUST_ENOUGH = 1.05
"""Room for a little more than a rank's share of the weights, and far too little for the next smaller split."""


def load_paths(engine: EngineHandle) -> Verdict:
    """A Hugging Face folder, a per-rank checkpoint and the built engine give the same tokens."""
    engine = engine.able_to("saving")
    context = engine.context
    requests = short_requests(engine, 3, score_prompt=True)
    engine.unload()  # so that no adapter of an earlier check is saved along
    first = send(engine, "built engine", requests)
    built = completions_of(first)
    problems = []
    findings = judged(engine, first)
    everywhere = context.session.logs.absolute() if engine.worker().remote else None  # each node has its own /tmp
    with tempfile.TemporaryDirectory(prefix="enginegate-", dir=everywhere) as saved:
        engine.call(engine_worker.save, Path(saved))
        files = len(list(Path(saved).glob("rank*")))
        if files != engine.settings.ranks:
            problems.append(f"the saved copy has {files} rank files for {engine.settings.ranks} ranks")
        source, *steps = context.artifacts.stages(engine.settings)
        folders = [
            ("Hugging Face folder", source),
            *(("checkpoint", step) for step in steps[:-1]),
            ("saved copy", Path(saved)),
        ]
        for name, folder in folders:
            run = send(EngineHandle(context, engine.settings, folder=folder), name, requests)
            findings += judged(engine, run)
            if differ(engine, built, completions_of(run)):
                problems.append(f"the {name} gives other tokens than the built engine")
    return conclude(engine, "load paths", problems, f"all {len(folders) + 1} give the same tokens", *findings)


def embedding_splits(engine: EngineHandle) -> Verdict:
    """Whole, split by vocabulary and split by hidden size. Each verdict includes every rank's embedding shape."""
    variants = {split: engine.variant(embedding=split) for split in ("whole", "vocab", "hidden")}
    findings: list[Finding] = []
    for split, variant in variants.items():
        requests = short_requests(engine, 3, score_prompt=True)
        findings += judged(engine, send(variant, f"embedding {split}", requests))
    return engine.context.conclude(findings)


def outer_launch(engine: EngineHandle) -> Verdict:
    """The engine serves on the ranks that mpirun started, as on several nodes, and starts none of its own."""
    run = send(engine, "outer launch", short_requests(engine, 2))
    if engine.worker().driven:
        return conclude(engine, "outer launch", _unlaunched(engine), "the ranks are mpirun's", *judged(engine, run))
    found = [
        (report.rank, *identity)
        for report, identity in zip(run.ranks, engine.call(engine_worker.identity), strict=True)
    ]
    expected = [(rank, rank, engine.settings.ranks, 0) for rank in range(engine.settings.ranks)]
    problems = []
    if found != expected:
        problems.append(f"(engine rank, MPI rank, world size, own processes) are {found}, not {expected}")
    return conclude(engine, "outer launch", problems, f"{len(found)} engine ranks are mpirun's", *judged(engine, run))


def _unlaunched(engine: EngineHandle) -> list[str]:
    """A driver cannot be asked about ranks, so look at the processes that the launch has led to."""
    found, spawned = engine.worker().census()
    problems = []
    if found != list(range(engine.settings.ranks)):
        problems.append(f"mpirun's ranks are {found}")
    if spawned:
        problems.append(f"the engine spawned {spawned} workers of its own")
    return problems


def automatic_tp(engine: EngineHandle) -> Verdict:
    """On GPUs just large enough for this case's split, `tp: auto` picks it, and the live ranks bear it out."""
    shape = engine.context.case.shape
    settings = engine.settings
    room = _JUST_ENOUGH * shape.parameters * DTYPE_BYTES[settings.dtype] / settings.ranks
    machine = Machine((Gpu("described", "described", room / WEIGHT_SHARE_OF_MEMORY / 1e9, 90),) * settings.ranks)
    chosen = smallest_tp(shape, settings.replace(tp=1), machine)
    held = [rank.layer_bytes for rank in engine.ranks()]
    problems = []
    if chosen != settings.tp:
        problems.append(f"it picked TP {chosen}, not {settings.tp}")
    if engine.profile().evidence is not None:  # its tensors are out of reach, so its own evidence has to do
        findings = judged(engine, send(engine, "split", short_requests(engine, 1)))
        return conclude(engine, "automatic TP", problems, f"TP {chosen}", *findings)
    if max(held) > room:
        problems.append(f"a rank holds {max(held)} bytes where {room:.0f} fit")
    if settings.tp > 1 and max(held) * settings.tp <= room:
        problems.append("the weights would have fitted with no split")
    return conclude(engine, "automatic TP", problems, f"TP {chosen}: ranks hold {max(held)} of {room:.0f} bytes")
