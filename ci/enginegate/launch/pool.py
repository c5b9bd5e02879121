"""Keeps one warm worker for each role, because starting one costs more than most checks."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from enginegate.launch.worker import Worker


class Pool:
    def __init__(self, logs: Path) -> None:
        self._logs = logs
        self._workers: dict[str, tuple[object, Worker]] = {}
        self._launches = 0

    def get(
        self,
        role: str,
        ranks: int,
        environment: Mapping[str, str],
        preload: Sequence[str] = (),
        wrapper: Sequence[str] = (),
    ) -> Worker:
        """The role's worker, replaced if it has failed or was started for another layout."""
        layout = (ranks, dict(environment), tuple(wrapper))
        known, worker = self._workers.get(role, (None, None))
        if worker is None or known != layout or not worker.alive:
            self.end(role)
            self._launches += 1
            worker = Worker(ranks, self._logs / f"{self._launches:03}-{role}", environment, preload, wrapper=wrapper)
            self._workers[role] = (layout, worker)
        return worker

    def end(self, role: str) -> None:
        if role in self._workers:
            self._workers.pop(role)[1].close()

    def close(self) -> None:
        with ThreadPoolExecutor() as threads:
            list(threads.map(self.end, list(self._workers)))
