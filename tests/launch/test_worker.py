import runpy
import subprocess
import tempfile
import time
from dataclasses import astuple
from pathlib import Path

import psutil
import pytest

from enginegate.errors import GpuFull, OutOfMemory, SetupError
from enginegate.launch.mpirun import Mpirun, find_mpirun
from enginegate.launch.worker import Incidents, Limits, TooSlow, Worker, WorkerDied, WorkerLost, WorkerPool

ENVIRONMENT = {"PYTHONPATH": f"{Path(__file__).parent}:{Path(__file__).parents[2] / 'ci'}"}
leftovers = runpy.run_path(str(Path(__file__).with_name("behaviours.py")))["leftovers"]


@pytest.fixture
def pool(tmp_path):
    pool = WorkerPool(tmp_path)
    yield pool
    pool.close()


def running(pids):
    return [pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE]


def test_ranks_form_one_mpi_job_with_a_log_each(pool):
    worker = pool.get("engine", 3, ENVIRONMENT)
    assert worker.call("behaviours:total", 5, timeout=30) == [(0, 15), (1, 15), (2, 15)]
    assert "hello from 2" in worker.log(2).read_text()
    assert "hello from 2" not in worker.log(1).read_text()
    assert pool.get("engine", 3, ENVIRONMENT) is worker


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", "rank 1 of 2 raised ValueError: planted"),
        ("SIGSEGV", "(?s)rank 1 of 2 died.*Segmentation fault"),
        ("SIGKILL", "rank 1 of 2 died"),
        ("hang", "(?s)rank 0, 1 of 2 hung.*stack of rank 0.*in misbehave.*stack of rank 1.*in misbehave"),
    ],
)
def test_a_bad_rank_ends_its_job_and_the_next_worker_is_sound(pool, how, message):
    worker = pool.get("engine", 2, ENVIRONMENT)
    with pytest.raises(WorkerLost, match=message):
        worker.call("behaviours:misbehave", how, timeout=3 if how == "hang" else 30)
    assert not running(worker.pids)
    assert pool.get("engine", 2, ENVIRONMENT).call("behaviours:total", 1, timeout=30) == [(0, 2), (1, 2)]


def test_ranks_order_sets_alike(pool, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "random")
    assert len(set(pool.get("engine", 2, ENVIRONMENT).call("builtins:hash", "adapter", timeout=30))) == 1


def test_a_rank_that_runs_out_of_memory_is_named(pool):
    with pytest.raises(WorkerLost, match="rank 1 of 2 raised MemoryError"):
        pool.get("engine", 2, ENVIRONMENT).call("behaviours:exhaust_memory", timeout=30)


def test_a_full_gpu_is_an_error_class_and_other_errors_are_not_of_it(pool):
    with pytest.raises(OutOfMemory):
        pool.get("engine", 1, ENVIRONMENT).call("builtins:exec", "raise OSError('CUDA out of memory')", timeout=30)
    dies = "import os; print('CUDA out of memory', flush=True); os._exit(1)"
    with pytest.raises(WorkerDied) as died:
        pool.get("engine", 1, ENVIRONMENT).call("builtins:exec", dies, timeout=30)
    assert isinstance(died.value, OutOfMemory)
    server = "from enginegate.errors import SetupError; raise SetupError('its log ends: CUDA out of memory')"
    with pytest.raises(GpuFull):
        pool.get("engine", 1, ENVIRONMENT).call("builtins:exec", server, timeout=30)
    with pytest.raises(WorkerLost) as raised:
        pool.get("engine", 1, ENVIRONMENT).call("builtins:exec", "raise OSError('no such file')", timeout=30)
    assert not isinstance(raised.value, OutOfMemory)


def test_silence_is_a_hang_and_slowness_is_not(tmp_path):
    worker = Worker(1, tmp_path / "log", ENVIRONMENT, limits=Limits(silence=3))
    assert worker.call("behaviours:work", 3, timeout=60) == ["done"]
    with pytest.raises(WorkerLost, match="hung: no answer, and no sign of progress"):
        worker.call("time:sleep", 600, timeout=600)


def test_work_that_outlasts_its_deadline_is_no_verdict(pool):
    with pytest.raises(TooSlow, match=r"(?s)still at work at the deadline of 3 s.*in work"):
        pool.get("engine", 1, ENVIRONMENT).call("behaviours:work", 100, timeout=3)


def test_a_stopped_rank_does_not_block_a_long_message(pool):
    worker = pool.get("engine", 1, ENVIRONMENT)
    worker.call("behaviours:stop_self", timeout=30)
    while psutil.Process(worker.pids[0]).status() != psutil.STATUS_STOPPED:
        time.sleep(0.05)
    with pytest.raises(WorkerLost, match="hung"):
        worker.call("builtins:len", bytes(2**24), timeout=1)
    assert not running(worker.pids)


def test_closing_ends_what_the_ranks_made_and_nothing_else(pool):
    worker = pool.get("engine", 1, ENVIRONMENT)
    (made,) = worker.call("behaviours:litter", timeout=30)
    worker.call("behaviours:block_the_exit", timeout=30)
    with subprocess.Popen(["sleep", "60"]) as bystander, tempfile.NamedTemporaryFile(dir="/dev/shm") as foreign:
        assert len(leftovers(made)) == 8
        pool.close()
        assert leftovers(made) == []
        assert running([bystander.pid])
        assert Path(foreign.name).exists()
        bystander.kill()


def test_segments_made_just_before_a_rank_dies_are_removed(pool):
    worker = pool.get("engine", 1, ENVIRONMENT)
    worker.call("os:getpid", timeout=30)
    name = f"test{worker.pids[0]}"
    foreign = Path(f"/dev/shm/{name}-foreign")
    foreign.touch()
    with pytest.raises(WorkerLost, match="died"):
        worker.call("behaviours:make_segments_and_die", name, timeout=30)
    left = list(foreign.parent.glob(f"{name}-*"))
    for file in left:
        file.unlink()
    assert left == [foreign]


def test_a_launch_that_fails_is_tried_again_and_says_so(tmp_path):
    tries = iter([["false"]])

    class FailsOnce(Mpirun):
        def command(self, ranks, program):
            return next(tries, None) or super().command(ranks, program)

    incidents = Incidents()
    worker = Worker(
        1, tmp_path / "log", launcher=FailsOnce(*astuple(find_mpirun())), limits=Limits(retries=1), incidents=incidents
    )
    assert worker.call("builtins:abs", -1, timeout=30) == [1]
    worker.close()
    assert [error.split(".")[0] for error in incidents.retried] == ["mpirun could not start the worker"]


def test_a_rank_refuses_the_wrong_world_size(tmp_path):
    class OneShort(Mpirun):
        def command(self, ranks, program):
            return super().command(ranks - 1, program)

    worker = Worker(2, tmp_path / "log", launcher=OneShort(find_mpirun().path, find_mpirun().version))
    with pytest.raises(SetupError, match="the world size is 1, not 2"):
        worker.call("os:getpid", timeout=30)


def test_an_outer_job_does_not_leak_into_ours():
    inherited = {"SLURM_PROCID": "3", "OMPI_COMM_WORLD_RANK": "1", "PMI_RANK": "1", "HF_HOME": "models"}
    assert set(find_mpirun().environment(inherited)) & set(inherited) == {"HF_HOME"}
    assert Mpirun("mpirun", "HYDRA build details:").command(2, ["x"]) == ["mpirun", "-n", "2", "x"]


@pytest.mark.integration
@pytest.mark.parametrize("as_server", [False, True])
def test_a_program_that_a_worker_starts_can_spawn_ranks(pool, as_server):
    worker = pool.get("engine", 1, ENVIRONMENT)
    assert worker.call("behaviours:run_a_program_that_spawns", as_server, timeout=60) == ["7"]


def test_only_our_own_ranks_are_held_to_shared_memory():
    mpirun = Mpirun("mpirun", "mpirun (Open MPI) 4.1.8")
    assert "tcp" not in mpirun.rank_environment({})["OMPI_MCA_btl"]
    assert "tcp" in mpirun.environment({})["OMPI_MCA_btl"]
    assert mpirun.environment({})["OMPI_MCA_btl_tcp_if_include"] == "lo"
    assert mpirun.environment({"OMPI_MCA_btl": "self,uct"})["OMPI_MCA_btl"] == "self,uct"
