import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from uv import find_uv_bin

pytestmark = pytest.mark.integration


def test_ranks_are_supervised_across_nodes(cluster, tmp_path):
    # The pinned Open MPI speaks only PMIx. This environment has MPICH, and borrows every other package.
    folder = tmp_path / "mpich"
    subprocess.run([find_uv_bin(), "venv", "--quiet", "--python", sys.executable, folder], check=True)
    subprocess.run([find_uv_bin(), "pip", "install", "--quiet", "--python", folder, "mpich==5.0.2"], check=True)
    (site,) = folder.glob("lib/python*/site-packages")
    (site / "borrowed.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")

    inner = ["-m", "pytest", "--noconftest", "--tb=short", "--durations=0", f"--basetemp={tmp_path}/inner"]
    tests = Path(__file__).with_name("in_allocation.py")
    log = cluster.batch(folder / "bin/python", *inner, tests, folder=tmp_path)
    assert "= 9 passed in" in log, log


GPUS_OF_STEPS = """if True:
    import os
    from enginegate.launch.slurm.allocation import ask, with_other_nodes
    from enginegate.plan.machine import Machine
    launcher = with_other_nodes(Machine(), "none", []).launcher(3, ())
    print(ask(launcher.command(["printenv", "CUDA_VISIBLE_DEVICES"]), launcher.environment(os.environ)).split())
"""


@pytest.mark.parametrize(
    ("asking", "printed"),
    [
        ("--gpus=4", "['0,1', '0,1', '0,1']"),
        ("--ntasks=4 --ntasks-per-node=2 --gpus-per-task=1", "['0,1', '0,1', '0,1']"),
        ("--gpus=3", "spread unevenly (2 on n1, 1 on n2)"),
    ],
)
def test_a_step_gets_all_of_a_nodes_gpus_however_the_job_asked(cluster, tmp_path, asking, printed):
    assert printed in cluster.batch(sys.executable, "-c", GPUS_OF_STEPS, folder=tmp_path, asking=asking.split())
