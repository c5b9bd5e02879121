"""What this host has for lanes, and what a case would take of it."""

import contextlib
import os
from pathlib import Path

import psutil

from enginegate.gates.probing import BUDGETS
from enginegate.harness.session import Session
from enginegate.plan.case import Case
from enginegate.plan.placement import WORKERS_GB, Placement, build_gb, case_gb
from enginegate.run.parallel.packing import WHOLE_GPU, Demand

_CGROUP = Path("/sys/fs/cgroup")
"""In a container, the kernel's own counts are the host's."""


def cores() -> int:
    """How many this process may use."""
    count = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        return max(1, min(count, quota // period))
    return count


def memory_gb() -> float:
    """How much of the host's memory this process may still take."""
    limits = [psutil.virtual_memory().available]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int((_CGROUP / name).read_text()))
    megabytes = os.environ.get("SLURM_MEM_PER_NODE", "")
    if megabytes.isdigit() and int(megabytes):
        limits.append(int(megabytes) * 2**20)
    return min(limits) / 1e9


def demand_of(case: Case, placement: Placement, session: Session) -> Demand:
    whole = case_gb(case.shape, case.settings, BUDGETS[case.tier].boundary)
    if not placement.gpus:
        return Demand(case, 0, 0, whole + case.settings.ranks - 1)
    shares = session.backend.shares_gpus() and case.settings.ranks == 1
    gpu_gb = max(whole, case.needs.gpu_memory_gb) if shares else WHOLE_GPU
    # CUDA's libraries double what a worker takes of the host.
    return Demand(case, len(set(placement.gpus)), gpu_gb, 2 * WORKERS_GB + build_gb(case.shape, case.settings))
