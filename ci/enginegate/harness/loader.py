"""The one owner of GPU memory: it loads and unloads engines, and decides who gives way when a GPU is full.

Three workers can hold memory at once: the engine's, the reference's and the build's. Nothing else in a run ends one of
them to gain room, or remembers which engine is loaded.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from enginegate.backends import timing
from enginegate.backends.spec import BackendSpec
from enginegate.contract import Job, Profile, RankReport
from enginegate.errors import CheckFailed
from enginegate.harness.remote import engine_worker, reference_worker
from enginegate.launch.blame import OurLimit
from enginegate.launch.worker import Worker, WorkerLost, WorkerRaisedOurs
from enginegate.plan.case import Case
from enginegate.plan.machine import Gpu, used_memory_gb
from enginegate.plan.placement import engine_gb

if TYPE_CHECKING:
    from enginegate.harness.context import CaseContext
    from enginegate.harness.session import Session


class Loader:
    """Knows what each worker of a session holds, and is the only one to change that."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        self._pool = session.pool
        self._loaded: tuple[Worker, CaseContext, Path, Job] | None = None
        """The engine that a worker holds."""
        self._last_used: Worker | None = None
        """The last worker to have loaded an engine."""
        self._taking_turns = False
        """The GPU has proved too small for an engine and the reference at once."""

    def load_engine(self, context: "CaseContext", folder: Path, job: Job) -> Worker:
        """The engine's worker, with this engine loaded."""
        backend = self._session.backend
        worker = context.workers.engine(job)
        if self._loaded == (worker, context, folder, job):
            return worker
        if self._last_used is worker and not backend.reloads():
            self.end_engine()
        if self._taking_turns:
            self._pool.end("reference")
        self.make_room(context.case, context.placement.gpus, engine_gb(context.case.shape, job.settings))
        worker = context.workers.engine(job)
        self._last_used = worker
        self._loaded = None
        self._session.call(
            context.case, "load", worker, engine_worker.load, backend.entry, backend.arguments, folder, job
        )
        self._loaded = (worker, context, folder, job)
        return worker

    def unload_engine(self, case: Case) -> None:
        """Let the engine close itself. Its worker stays, and the next use loads it afresh."""
        loaded = self._loaded
        self._loaded = None
        if loaded and loaded[0].alive:
            self._session.call(case, "load", loaded[0], engine_worker.unload)

    def end_engine(self) -> None:
        """End the engine's ranks. The next use starts new ones."""
        self._pool.end("engine")

    def make_room(self, case: Case, gpus: Sequence[Gpu], gigabytes: float) -> None:
        """Have warm workers give up their models, the engine first, until each of the GPUs has this much free."""
        if _have_room(gpus, gigabytes):
            return
        try:
            self.unload_engine(case)
        except WorkerRaisedOurs as error:
            raise OurLimit.because(f"the engine could not be unloaded: {error}") from None
        except WorkerLost as error:
            raise CheckFailed(f"the engine failed as it was unloaded: {error}") from None
        reference = self._pool.running("reference")
        if reference is None or _have_room(gpus, gigabytes):
            return
        try:
            self._session.call(case, "load", reference, reference_worker.release)
        except WorkerLost as error:
            self._session.say(f"the reference failed as it gave up its memory, and will be replaced: {error}")

    def clear_for_engine(self) -> bool:
        """After an engine ran out of memory, end the reference. False if the two take turns already."""
        if self._taking_turns:
            return False
        self._taking_turns = True
        self._pool.end("reference")
        return True

    def clear_for_reference(self) -> None:
        """After the reference ran out of memory, end the others."""
        self._taking_turns = True
        self.end_engine()
        self._pool.end("build")

    def clear_for_timing(self, keep_engine_worker: bool) -> None:
        """An engine is timed with nothing else on its GPUs."""
        self._pool.end("reference")
        self._pool.end("build")
        if not keep_engine_worker:
            self.end_engine()

    def load_for_timing(
        self, case: Case, worker: Worker, name: str, backend: BackendSpec, folder: Path, job: Job
    ) -> list[tuple[Profile, RankReport, timing.Loop | None]]:
        """Load one of a measurement's engines under a name. Its worker may hold another beside it."""
        timeout = self._session.timeout_of(case)
        return worker.call(timing.load, name, backend.entry, backend.arguments, folder, job, timeout=timeout)

    def end_timing(self, roles: Sequence[str]) -> None:
        """End the workers of a measurement."""
        for role in roles:
            self._pool.end(role)

    def release_all(self, at_once: bool = False) -> None:
        """End every worker, so that the GPUs are free for something else."""
        self._pool.close(at_once)


def _have_room(gpus: Sequence[Gpu], gigabytes: float) -> bool:
    return all(gpu.memory_gb - used_memory_gb(gpu.uuid) >= gigabytes for gpu in gpus)
