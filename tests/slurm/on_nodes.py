"""What the ranks of `in_allocation.py` are made to do."""

import os
import signal
import time

from enginegate.launch import seat


def whereabouts():
    return *seat.rank_and_size(), os.environ["SLURMD_NODENAME"]


def gpus():
    return os.environ["CUDA_VISIBLE_DEVICES"], seat.taken.welcome.device, seat.taken.welcome.shares_gpu


def misbehave(how):
    if seat.taken.rank == 1:
        if how == "raise":
            raise ValueError("planted")
        if how != "hang":
            os.kill(os.getpid(), getattr(signal, how))
    time.sleep(600)
