"""What the ranks in test_worker.py are made to do."""

import os
import signal
import subprocess
import time


def total(value):
    from mpi4py import MPI

    print("hello from", MPI.COMM_WORLD.Get_rank())
    return MPI.COMM_WORLD.Get_rank(), MPI.COMM_WORLD.allreduce(value)


def misbehave(how):
    from mpi4py import MPI

    if MPI.COMM_WORLD.Get_rank() == 1:
        if how == "raise":
            raise ValueError("planted")
        if how == "hang":
            time.sleep(60)
        os.kill(os.getpid(), getattr(signal, how))
    MPI.COMM_WORLD.Barrier()


def leave_an_orphan():
    return subprocess.Popen(["sleep", "60"], start_new_session=True).pid
