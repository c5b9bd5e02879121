import pytest

from enginegate.launch.messages import rank_log
from enginegate.launch.process.postmortem import first_to_die

PIDS = {0: 15935, 1: 15936, 2: 15937}
CRASH = 'Fatal Python error: Segmentation fault\n\nCurrent thread:\n  File "engine.py", line 3 in step\n'


def mpich(rank, code):
    return f"=   PID {PIDS[rank]} RUNNING AT vm\n=   EXIT CODE: {code}\n=   CLEANING UP REMAINING PROCESSES\n"


def open_mpi(rank):
    return f"mpirun noticed that process rank {rank} with PID {PIDS[rank]} on node vm exited on\nsignal 9 (Killed).\n"


@pytest.mark.parametrize(
    ("launcher", "crashed", "noticed", "blamed"),
    [
        pytest.param(mpich(0, 9), [1], 0, 1, id="MPICH names its own victim, and another rank crashed"),
        pytest.param(mpich(0, 9), [], 1, 1, id="MPICH names its own victim, which outlived another rank"),
        pytest.param(mpich(1, 9), [], 0, 1, id="a rank was killed while we were not looking"),
        pytest.param(mpich(1, 11), [0, 1], 2, 1, id="MPICH names a rank that crashed"),
        pytest.param(open_mpi(0), [1], 1, 0, id="Open MPI names a rank that was killed"),
        pytest.param("", [], 2, 2, id="the launcher names nobody"),
    ],
)
def test_the_rank_that_died_first_is_blamed(tmp_path, launcher, crashed, noticed, blamed):
    log = tmp_path / "engine.mpirun.log"
    log.write_text(launcher)
    rank_logs = {rank: rank_log(tmp_path / "engine", rank) for rank in PIDS}
    for rank, file in rank_logs.items():
        file.write_text(CRASH if rank in crashed else "")
    assert first_to_die(log, rank_logs, PIDS, noticed) == blamed
