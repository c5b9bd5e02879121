"""What code inside a worker can ask of its own process: which rank it is, and to import libraries ahead of need."""

import gc
import importlib
import socket
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass

from enginegate.launch.messages import Welcome


@dataclass(frozen=True)
class RankInfo:
    """What a rank that srun started knows of its place among the others."""

    rank: int
    size: int
    address: str
    """The address of this node on its way to the controller."""
    welcome: Welcome
    listener: socket.socket | None
    """Only rank 0 has one, at `welcome.meeting`, for an engine whose ranks need a place to meet."""


taken: RankInfo | None = None
"""This process's own place, which `launch.rank` sets. None in a launch on one host."""


def rank_and_size() -> tuple[int, int]:
    if taken:
        return taken.rank, taken.size
    from mpi4py import MPI

    return MPI.COMM_WORLD.Get_rank(), MPI.COMM_WORLD.Get_size()


def import_ahead(modules: Sequence[str]) -> None:
    """Import large libraries before a call needs them."""
    if all(module in sys.modules for module in modules):
        return
    # Imports make a million objects that live for ever. Sweeping them again at every unload costs seconds.
    gc.collect()
    gc.disable()
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception:  # only a head start: the first call meets the same error and reports it
            traceback.print_exc()
    gc.freeze()
    gc.enable()
