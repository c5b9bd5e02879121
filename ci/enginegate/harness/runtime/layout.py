"""How an engine is loaded, split and launched."""

import tempfile
from pathlib import Path

from enginegate.gates.verdict import Finding, Verdict
from enginegate.harness.engine import EngineHandle
from enginegate.harness.runtime.common import completions_of, conclude, differ, judged, send, short_requests
from enginegate.plan.machine import Gpu, Machine
from enginegate.plan.placement import WEIGHT_SHARE_OF_MEMORY, smallest_tp
from enginegate.plan.settings import DTYPE_BYTES


def load_paths(engine: EngineHandle) -> Verdict:
    """A Hugging Face folder, a per-rank checkpoint and the built engine give the same tokens."""
    engine = engine.able_to("saving")
    context, requests = engine.context, short_requests(engine, 3, score_prompt=True)
    # Load afresh, so that no adapter of an earlier check is saved along.
    context.session.loaded = None
    built = completions_of(send(engine, "built engine", requests))
    problems, findings = [], []
    everywhere = context.session.logs.absolute() if engine.worker().remote else None  # each node has its own /tmp
    with tempfile.TemporaryDirectory(prefix="enginegate-", dir=everywhere) as saved:
        engine.call("invoke", "save", Path(saved))
        if (files := len(list(Path(saved).glob("rank*")))) != engine.settings.ranks:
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
    findings: list[Finding] = []
    for split in ("whole", "vocab", "hidden"):
        requests = short_requests(engine, 3, score_prompt=True)
        findings += judged(engine, send(engine.variant(embedding=split), f"embedding {split}", requests))
    return engine.context.conclude(findings)


def outer_launch(engine: EngineHandle) -> Verdict:
    """The engine serves on the ranks that mpirun started, as on several nodes, and starts none of its own."""
    run = send(engine, "outer launch", short_requests(engine, 2))
    if engine.worker().driven:
        return conclude(engine, "outer launch", _unlaunched(engine), "the ranks are mpirun's", *judged(engine, run))
    found = [(report.rank, *identity) for report, identity in zip(run.ranks, engine.call("identity"), strict=True)]
    expected = [(rank, rank, engine.settings.ranks, 0) for rank in range(engine.settings.ranks)]
    problems = [f"(engine rank, MPI rank, world size, own processes) are {found}, not {expected}"] * (found != expected)
    return conclude(engine, "outer launch", problems, f"{len(found)} engine ranks are mpirun's", *judged(engine, run))


def _unlaunched(engine: EngineHandle) -> list[str]:
    """A driver cannot be asked about ranks, so look at the processes that the launch has led to."""
    found, spawned = engine.worker().census()
    problems = [f"mpirun's ranks are {found}"] * (found != list(range(engine.settings.ranks)))
    return problems + [f"the engine spawned {spawned} workers of its own"] * bool(spawned)


def automatic_tp(engine: EngineHandle) -> Verdict:
    """On GPUs just large enough for this case's split, `tp: auto` picks it, and the live ranks bear it out."""
    shape, settings = engine.context.case.shape, engine.settings
    room = 1.05 * shape.parameters * DTYPE_BYTES[settings.dtype] / settings.ranks
    machine = Machine((Gpu("described", "described", room / WEIGHT_SHARE_OF_MEMORY / 1e9, 90),) * settings.ranks)
    chosen = smallest_tp(shape, settings.replace(tp=1), machine)
    held = [rank.layer_bytes for rank in engine.ranks()]
    problems = [f"it picked TP {chosen}, not {settings.tp}"] * (chosen != settings.tp)
    if engine.profile().evidence is not None:
        return conclude(
            engine,
            "automatic TP",
            problems,
            f"TP {chosen}",
            *judged(engine, send(engine, "split", short_requests(engine, 1))),
        )
    problems += [f"a rank holds {max(held)} bytes where {room:.0f} fit"] * (max(held) > room)
    problems += ["the weights would have fitted with no split"] * (settings.tp > 1 and max(held) * settings.tp <= room)
    return conclude(engine, "automatic TP", problems, f"TP {chosen}: ranks hold {max(held)} of {room:.0f} bytes")
