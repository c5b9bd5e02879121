"""Gives a case GPUs that no other run on this host is using."""

import random
import shutil
import time
from collections.abc import Callable
from dataclasses import replace

from enginegate.errors import SetupError
from enginegate.launch.leases import Leases
from enginegate.launch.process import segments
from enginegate.plan.machine import Machine
from enginegate.plan.placement import Placement

WAIT_SECONDS = 2 * 3600
"""How long a run waits for GPUs that other runs hold."""
LEAST_SHARED_MEMORY = 2**28
"""NCCL passes data between GPUs through /dev/shm, of which a container gets only 64 MB by default."""


class GpusTaken(SetupError):
    """Other runs have held the GPUs for too long."""


def lease(
    leases: Leases,
    machine: Machine,
    place: Callable[[Machine], Placement],
    before_waiting: Callable[[], None],
    patient: bool = True,
) -> Placement:
    """Lease all of a case's GPUs or none, so two runs cannot each hold half of what the other needs."""
    wanted = place(machine)
    if not wanted.gpus:
        return wanted
    if len(set(wanted.gpus)) > 1:
        require_shared_memory()
    gpus = {gpu.uuid: gpu for gpu in machine.gpus}
    deadline = time.monotonic() + WAIT_SECONDS
    waiting = False
    while True:
        held = leases.held  # warm workers are on these
        leases.take_free(gpus)
        placement = place(replace(machine, gpus=tuple(gpus[uuid] for uuid in leases.held)))
        if len(set(placement.gpus)) == len(set(wanted.gpus)):
            leases.keep_only([*held, *(gpu.uuid for gpu in placement.gpus)])
            return placement
        if not patient or time.monotonic() > deadline:
            leases.keep_only(held)
            raise GpusTaken(
                f"other runs have held the GPUs for {WAIT_SECONDS // 3600} hours. The leases: {leases.folder}"
            )
        if not waiting:
            before_waiting()
        waiting = True
        leases.keep_only(())
        time.sleep(random.SystemRandom().uniform(0.2, 1))  # two runs that wait in step would block each other


def has_shared_memory() -> bool:
    return not segments.FOLDER.is_dir() or shutil.disk_usage(segments.FOLDER).free >= LEAST_SHARED_MEMORY


def require_shared_memory() -> None:
    if not has_shared_memory():
        free = shutil.disk_usage(segments.FOLDER).free
        raise SetupError(
            f"{segments.FOLDER} has {free // 2**20} MB free, too little for NCCL. "
            "Start the container with --shm-size 16g, or clear what killed jobs left there."
        )
