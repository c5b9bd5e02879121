"""Keeps one warm worker for each role, because starting one costs more than most checks."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from enginegate.errors import SetupError
from enginegate.launch.srun import Srun
from enginegate.launch.worker import Patience, Worker


class Pool:
    def __init__(self, logs: Path, patience: Patience | None = None) -> None:
        self._logs, self._patience = logs, patience
        self._workers: dict[str, tuple[object, Worker]] = {}
        # A resumed run keeps the logs that it finds.
        self._launches = max((int(log.name.partition("-")[0]) for log in logs.glob("[0-9]*-*.mpirun.log")), default=0)
        self.used: dict[Worker, None] = {}
        """The workers that were asked for since this was last cleared, in order."""

    def get(
        self,
        role: str,
        ranks: int,
        environment: Mapping[str, str],
        preload: Sequence[str] = (),
        wrapper: Sequence[str] = (),
        launcher: Srun | None = None,
    ) -> Worker:
        """The role's worker, replaced if it has failed or was started for another layout."""
        layout = (ranks, dict(environment), tuple(wrapper), launcher)
        known, worker = self._workers.get(role, (None, None))
        if worker is None or known != layout or not worker.alive:
            self.end(role)
            worker = Worker(ranks, self._new_log_prefix(role), environment, preload, launcher, wrapper, self._patience)
            self._workers[role] = (layout, worker)
        self.used[worker] = None
        return worker

    def _new_log_prefix(self, role: str) -> Path:
        """Lanes share the folder, so a name is claimed by making its first file."""
        self._logs.mkdir(parents=True, exist_ok=True)
        while True:
            self._launches += 1
            prefix = self._logs / f"{self._launches:03}-{role}"
            try:
                Path(f"{prefix}.mpirun.log").touch(exist_ok=False)
            except FileExistsError:
                continue
            except OSError as error:
                raise SetupError(f"cannot start a worker: {error}") from None
            return prefix

    def running(self, role: str) -> Worker | None:
        _, worker = self._workers.get(role, (None, None))
        return worker if worker and worker.alive else None

    def end(self, role: str, at_once: bool = False) -> None:
        if role in self._workers:
            self._workers.pop(role)[1].close(at_once)

    def close(self, at_once: bool = False) -> None:
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda role: self.end(role, at_once), list(self._workers)))
