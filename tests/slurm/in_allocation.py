"""Tests that need a job of two nodes around them. `test_ranks.py` submits them."""

import os
import pickle
import runpy
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from enginegate.errors import SetupError
from enginegate.launch.messages import SECRET
from enginegate.launch.slurm.allocation import with_other_nodes
from enginegate.launch.worker import Worker, WorkerDied, WorkerLost
from enginegate.plan.machine import Gpu, Machine

TESTS = Path(__file__).parents[1]
leftovers = runpy.run_path(str(TESTS / "launch/behaviours.py"))["leftovers"]
ENVIRONMENT = {
    "PYTHONPATH": f"{TESTS}/slurm:{TESTS}/launch:{TESTS.parent}/ci",
    "PATH": f"{TESTS}/trtllm/standin/bin:{os.environ['PATH']}",
}


@pytest.fixture(scope="module")
def allocation(tmp_path_factory):
    return with_other_nodes(Machine(), "none", [tmp_path_factory.mktemp("shared")])


@pytest.fixture
def start(allocation, tmp_path):
    workers = []

    def start(ranks=2, gpus=(), wrapper=(), **changes):
        launcher = replace(allocation, **changes).launcher(ranks, gpus)
        workers.append(Worker(ranks, tmp_path / f"log{len(workers)}", ENVIRONMENT, (), launcher, wrapper))
        return workers[-1]

    yield start
    for worker in workers:
        worker.close()
        assert not [pid for pid in worker.pids if psutil.pid_exists(pid)]


def test_ranks_get_their_nodes_and_gpus_and_keep_the_secret(start, allocation):
    assert (allocation.nodes, allocation.address) == (("n1", "n2"), "127.0.0.1")
    homes = {"GPU-a": "n1", "GPU-b": "n2", "GPU-c": "n2"}
    worker = start(3, [Gpu(uuid, "described", 80, 90) for uuid in homes], homes=homes)
    assert worker.call("on_nodes:whereabouts", timeout=60) == [(0, 3, "n1"), (1, 3, "n2"), (2, 3, "n2")]
    own = [("GPU-a", 0, False), ("GPU-b,GPU-c", 0, False), ("GPU-b,GPU-c", 1, False)]
    assert worker.call("on_nodes:gpus", timeout=60) == own

    ours = [psutil.Process(), *map(psutil.Process, worker.pids)]
    listening = [link.laddr.ip for process in ours for link in process.net_connections() if link.status == "LISTEN"]
    assert listening == ["127.0.0.1"] * 2
    secret = psutil.Process(worker.pids[0]).environ()[SECRET]
    lines = [" ".join(process.cmdline()) for process in (*worker.processes(), *ours, ours[-1].parent())]
    assert secret not in "".join([*lines, *(log.read_text() for log in worker.logs)])


@pytest.mark.parametrize(
    ("how", "error", "message"),
    [
        ("raise", WorkerLost, "rank 1 of 2 on n2 raised ValueError: planted"),
        ("SIGSEGV", WorkerDied, "(?s)rank 1 of 2 on n2 died.*Segmentation fault"),
        ("hang", WorkerLost, "(?s)rank 0, 1 of 2 hung.*stack of rank 0.*in misbehave.*stack of rank 1.*in misbehave"),
        ("SIGTERM", SetupError, "rank 1 on n2 was stopped from outside"),
    ],
)
def test_a_bad_rank_is_named_and_all_that_the_ranks_made_is_gone(start, how, error, message):
    worker = start()
    made = worker.call("behaviours:litter", timeout=60) if how == "SIGSEGV" else []
    worker.call("time:sleep", len(made), timeout=60)  # a keeper must see a segment in use before it may remove it
    with pytest.raises(error, match=message):
        worker.call("on_nodes:misbehave", how, timeout=5 if how == "hang" else 60)
    assert [leftovers(own) for own in made] == [[]] * len(made)


def test_nothing_outlives_a_killed_controller(allocation, tmp_path):
    script = """if True:
        import os, pathlib, pickle, sys
        from enginegate.launch.worker import Worker
        worker = Worker(2, pathlib.Path("log"), launcher=pickle.load(sys.stdin.buffer))
        pathlib.Path("made").write_bytes(pickle.dumps(worker.call("behaviours:litter", timeout=60)))
        worker.call("time:sleep", 2, timeout=60)
        os.kill(os.getpid(), 9)
    """
    launcher = pickle.dumps(allocation.launcher(2, ()))
    subprocess.run([sys.executable, "-c", script], input=launcher, cwd=tmp_path, env=os.environ | ENVIRONMENT)
    made, deadline = pickle.loads((tmp_path / "made").read_bytes()), time.monotonic() + 60
    while any(map(leftovers, made)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert list(map(leftovers, made)) == [[], []]


def test_an_mpi_that_srun_cannot_join_is_refused(start):
    with pytest.raises(SetupError, match=r"--mpi"):
        start(mpi="cray_shasta").call("os:getpid", timeout=60)


def test_mpi_spans_the_nodes(start):
    assert start(mpi="pmi2").call("behaviours:total", 5, timeout=60) == [(0, 10), (1, 10)]


def test_the_trtllm_launcher_gets_a_task_on_each_node(start):
    worker = start(mpi="pmi2", wrapper=["trtllm-llmapi-launch"])
    assert worker.call("os:getenv", "tllm_mpi_size", timeout=60) == ["2"]
    assert worker.census() == ([0, 1], 0)
    worker.close(at_once=True)
