"""Where this process sits among the ranks that srun started. They may have no MPI to ask."""

import socket
from dataclasses import dataclass

from enginegate.launch.messages import Welcome


@dataclass(frozen=True)
class Seat:
    rank: int
    size: int
    address: str
    """This node's, on the way to the controller."""
    welcome: Welcome
    listener: socket.socket | None
    """Rank 0's, at `welcome.meeting`, for an engine whose ranks need a place to meet."""


taken: Seat | None = None
"""None in a launch on one host."""


def rank_and_size() -> tuple[int, int]:
    if taken:
        return taken.rank, taken.size
    from mpi4py import MPI

    return MPI.COMM_WORLD.Get_rank(), MPI.COMM_WORLD.Get_size()
