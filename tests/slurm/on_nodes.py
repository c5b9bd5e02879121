"""What the ranks of `in_allocation.py` are made to do."""

import os
import signal
import time

from enginegate.launch import this_rank


def whereabouts():
    return *this_rank.rank_and_size(), os.environ["SLURMD_NODENAME"]


def gpus():
    return os.environ["CUDA_VISIBLE_DEVICES"], this_rank.taken.welcome.device, this_rank.taken.welcome.shares_gpu


def misbehave(how):
    if this_rank.taken.rank == 1:
        if how == "raise":
            raise ValueError("planted")
        if how != "hang":
            os.kill(os.getpid(), getattr(signal, how))
    time.sleep(600)
