import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from enginegate.errors import SetupError
from enginegate.launch.mpirun import Mpirun, find_mpirun
from enginegate.launch.pool import Pool
from enginegate.launch.worker import Worker, WorkerLost

ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parent)}


@pytest.fixture
def pool(tmp_path):
    pool = Pool(tmp_path)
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
        ("hang", "(?s)missed the deadline of 2 s.*in misbehave"),
    ],
)
def test_a_bad_rank_ends_its_job_and_the_next_worker_is_sound(pool, how, message):
    worker = pool.get("engine", 2, ENVIRONMENT)
    with pytest.raises(WorkerLost, match=message):
        worker.call("behaviours:misbehave", how, timeout=2 if how == "hang" else 30)
    assert not running(worker.pids)
    assert pool.get("engine", 2, ENVIRONMENT).call("behaviours:total", 1, timeout=30) == [(0, 2), (1, 2)]


def test_ranks_order_sets_alike(pool, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "random")
    assert len(set(pool.get("engine", 2, ENVIRONMENT).call("builtins:hash", "adapter", timeout=30))) == 1


def test_closing_ends_what_the_ranks_started_and_nothing_else(pool):
    with subprocess.Popen(["sleep", "60"]) as bystander:
        orphans = pool.get("engine", 1, ENVIRONMENT).call("behaviours:leave_an_orphan", timeout=30)
        pool.close()
        assert running([*orphans, bystander.pid]) == [bystander.pid]
        bystander.kill()


def test_a_rank_refuses_the_wrong_world_size(tmp_path):
    class OneShort(Mpirun):
        def command(self, ranks, program):
            return super().command(ranks - 1, program)

    worker = Worker(2, tmp_path / "log", launcher=OneShort(find_mpirun().path, find_mpirun().version))
    with pytest.raises(SetupError, match="the world size is 1, not 2"):
        worker.call("os:getpid", timeout=30)


def test_a_busy_rank_ends_when_its_controller_is_killed(tmp_path):
    script = f"""if True:
        import pathlib
        from enginegate.launch.worker import Worker
        worker = Worker(1, pathlib.Path({str(tmp_path)!r}) / "log")
        print(*worker.call("os:getpid", timeout=30), flush=True)
        worker.call("time:sleep", 60, timeout=60)
    """
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as controller:
        rank = psutil.Process(int(controller.stdout.readline()))
        controller.kill()
    assert psutil.wait_procs([rank], timeout=20)[1] == []


def test_an_outer_job_does_not_leak_into_ours():
    inherited = {"SLURM_PROCID": "3", "OMPI_COMM_WORLD_RANK": "1", "PMI_RANK": "1", "HF_HOME": "models"}
    assert set(find_mpirun().environment(inherited)) & set(inherited) == {"HF_HOME"}
    assert Mpirun("mpirun", "HYDRA build details:").command(2, ["x"]) == ["mpirun", "-n", "2", "x"]
