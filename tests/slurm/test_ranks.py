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
