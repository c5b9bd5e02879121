"""What the ranks of the soak do."""

import os
import subprocess
import tempfile
import time

from mpi4py import MPI


def build(out):
    (out / f"rank{MPI.COMM_WORLD.Get_rank()}").write_bytes(bytes(2**16))
    time.sleep(0.2)


def litter_and_add(run):
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    os.write(tempfile.mkstemp(prefix=f"{run}-", dir="/dev/shm")[0], b"x")
    time.sleep(0.3)
    return MPI.COMM_WORLD.allreduce(1)
