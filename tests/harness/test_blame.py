"""What is the engine's fault, and what may be tried again."""

import os
import signal

import pytest

from enginegate.errors import CheckFailed, EngineOutOfMemory, GpuFull
from enginegate.launch.worker import Limits, WorkerLost, WorkerOutOfMemory
from enginegate.plan.machine import Gpu
from enginegate.plan.placement import Placement


@pytest.mark.integration
def test_a_reference_that_dies_is_asked_again_and_says_so(open_case, session, monkeypatch):
    monkeypatch.setattr(session, "limits", Limits(retries=1))
    monkeypatch.setattr(session.pool.incidents, "retried", [])
    context = open_case("llama")
    tokens = context.encode(["a sentence"])
    os.kill(context.workers.reference().pids[0], signal.SIGKILL)
    assert context.encode(["a sentence"]) == tokens
    assert [error.partition(".")[0] for error in session.pool.incidents.retried] == [
        "the reference failed: rank 0 of 1 died"
    ]


@pytest.mark.parametrize(
    ("occupied", "error", "kind"),
    [
        ({}, WorkerOutOfMemory("CUDA out of memory"), EngineOutOfMemory),
        ({"GPU-a": 70}, WorkerOutOfMemory("CUDA out of memory"), GpuFull),
        ({"GPU-a": 70}, WorkerLost("died"), CheckFailed),
    ],
)
def test_memory_that_others_held_is_not_the_engines_fault(open_case, session, monkeypatch, occupied, error, kind):
    monkeypatch.setattr(session, "occupied_gb", occupied)
    context = open_case("llama")
    context.placement = Placement((Gpu("GPU-a", "H100", 80, 90),))
    assert type(context.blame("the engine failed", error)) is kind
