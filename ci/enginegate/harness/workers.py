"""The three workers of a case."""

import os
from collections.abc import Sequence

from enginegate.backends.spec import planned_job
from enginegate.contract import TRUST_VARIABLE, Job
from enginegate.harness.session import Session
from enginegate.launch.slurm.srun import Allocation
from enginegate.launch.worker import Worker
from enginegate.plan.case import Case
from enginegate.plan.placement import Placement

_ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"
_BUSY_CORES = 2
"""With no more cores than this, a worker that starts early only slows the one that is needed first."""


class Workers:
    """Gets a case's workers from the session's pool, each on the right GPUs."""

    def __init__(self, session: Session, case: Case, placement: Placement) -> None:
        self._session = session
        self._case = case
        self._placement = placement
        cores = session.cores or len(os.sched_getaffinity(0))
        self.starts_ahead = cores > _BUSY_CORES
        """Start all three with the first, which pays where there are idle cores."""

    def engine(self, job: Job, role: str = "engine") -> Worker:
        """The ranks that hold the engine."""
        wrapper = self._session.backend.driver(job)
        ranks = 1 if wrapper == () else job.settings.ranks
        return self._get(role, ranks, job.settings.ranks, self._backend_module(), wrapper or ())

    def build(self, gpus: int = 1) -> Worker:
        """The rank that builds. ModelOpt patches the classes that it quantizes, so it stays out of the others."""
        if not self._session.pool.running("build") and self.starts_ahead:
            self._start_the_others()
        return self._get("build", 1, min(gpus, self._on_first_node()), self._backend_module())

    def reference(self) -> Worker:
        """The rank that holds the reference and the controls."""
        return self._get("reference", 1, 1, "enginegate.modeling.reference.reference_worker")

    def _start_the_others(self) -> None:
        """What is being built will be run and judged, so their start need not wait for the build's."""
        if not self._session.pool.running("reference"):
            self.reference()
        if not self._session.pool.running("engine"):
            self.engine(planned_job(self._case, self._placement.device))

    def _on_first_node(self) -> int:
        """How many of the case's GPUs lie on the node of the first."""
        machine = self._session.machine
        gpus = self._placement.gpus
        if not isinstance(machine, Allocation):
            return len(gpus)
        nodes = [machine.homes[gpu.uuid] for gpu in gpus]
        return next((index for index, node in enumerate(nodes) if node != nodes[0]), len(nodes))

    def tool(self, role: str, gpus: int) -> Worker:
        """A rank for running a program that starts its own ranks."""
        return self._get(role, 1, gpus, self._backend_module())

    def _backend_module(self) -> str:
        return self._session.backend.entry.partition(":")[0]

    def _get(self, role: str, ranks: int, gpus: int, preload: str, wrapper: Sequence[str] = ()) -> Worker:
        machine = self._session.machine
        own = self._placement.gpus[:gpus]
        launcher = machine.launcher(ranks, own) if isinstance(machine, Allocation) else None
        environment = {
            "CUDA_VISIBLE_DEVICES": ",".join(dict.fromkeys(gpu.uuid for gpu in own)),
            # A change here replaces the worker, so one model's code is never in another's process.
            TRUST_VARIABLE: "1" if self._case.model.trust_remote_code else "",
            "TRTLLM_NO_USAGE_STATS": "1",
        }
        if role == "reference" and self._session.reference_memory_gb and _ALLOCATOR not in os.environ:
            # Otherwise waiting sequences settle in the block that the embedding left, and the head needs another.
            environment[_ALLOCATOR] = "expandable_segments:True"
        if self._session.cores and "OMP_NUM_THREADS" not in os.environ:
            environment["OMP_NUM_THREADS"] = str(max(1, self._session.cores // ranks))
        return self._session.pool.get(role, ranks, environment, [preload], wrapper, launcher)
