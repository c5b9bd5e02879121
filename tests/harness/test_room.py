"""Real workers give up their models. Only the GPU and its free memory are described."""

import pytest

from enginegate.errors import CheckFailed
from enginegate.gates import probes
from enginegate.harness.engine import EngineHandle
from enginegate.harness.reference import ReferenceHandle
from enginegate.launch.worker import WorkerOutOfMemory
from enginegate.plan.machine import Gpu
from enginegate.plan.placement import Placement

GPUS = [Gpu("GPU-0", "H100", 80, 90)]


def holds(session, role):
    module, name = {"engine": ("backends", "_engine"), "reference": ("modeling.reference", "_models")}[role]
    question = f"bool(__import__('sys').modules['enginegate.{module}.{role}_worker'].{name})"
    return session.pool.running(role).call("builtins:eval", question, timeout=60)[0]


def test_the_engine_and_then_the_reference_make_room_and_come_back(open_case, session, monkeypatch):
    context = open_case("llama", seed=77)
    engine = EngineHandle(context)
    ReferenceHandle(context).judge(engine.run(probes.stopping())).require()
    assert {"generate", "reference", "control"} <= session.stopwatch.lap().keys()
    monkeypatch.setattr(
        "enginegate.harness.loader.used_memory_gb",
        lambda _: 20 * holds(session, "engine") + 50 * holds(session, "reference"),
    )
    for wanted, kept in ((10, [True, True]), (30, [False, True]), (31, [False, False])):
        session.loader.make_room(context.case, GPUS, wanted)
        assert [holds(session, role) for role in ("engine", "reference")] == kept
    ReferenceHandle(context).judge(engine.run(probes.rare_tokens())).require()


@pytest.mark.integration
def test_an_engine_that_crashes_as_it_makes_room_fails(open_case, session):
    context = open_case("llama")
    crash = "import os; from enginegate.backends import engine_worker as worker; worker._engine.close = os.abort"
    EngineHandle(context).worker().call("builtins:exec", crash, timeout=60)
    with pytest.raises(CheckFailed, match="failed as it was unloaded"):
        session.loader.make_room(context.case, GPUS, 100)


def test_an_engine_that_runs_out_of_memory_gets_the_gpu_to_itself_once(open_case, session, monkeypatch):
    context = open_case("llama")
    context.placement = Placement(tuple(GPUS))
    reference_was_running = []

    def full(*_):
        reference_was_running.append(reference.alive)
        raise WorkerOutOfMemory("CUDA out of memory")

    reference = context.workers.reference()
    monkeypatch.setattr(session.loader, "load_engine", full)
    monkeypatch.setattr(session.loader, "_taking_turns", False)
    with pytest.raises(CheckFailed, match="the engine failed: CUDA out of memory"):
        EngineHandle(context).worker()
    assert reference_was_running == [True, False]


def test_a_checkpoint_in_the_cases_precision_is_not_copied(open_case, llama):
    assert EngineHandle(open_case("llama")).folder == llama
    assert EngineHandle(open_case("llama", dtype="bfloat16")).folder != llama
