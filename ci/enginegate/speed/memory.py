"""GPU memory as the driver sees it, which covers any engine and all its processes."""

import threading
from collections.abc import Sequence

from enginegate.plan.machine import Gpu, used_memory_gb


class Peak:
    """Samples within a `with` block, and whenever it is asked to."""

    def __init__(self, gpus: Sequence[Gpu], every: float = 0.02) -> None:
        self._uuids, self._every, self._done = {gpu.uuid for gpu in gpus}, every, threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self.gb = 0.0

    def __enter__(self) -> "Peak":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        self.sample()

    def sample(self) -> None:
        self.gb = max(self.gb, sum(map(used_memory_gb, self._uuids)))

    def _watch(self) -> None:
        while self._uuids and not self._done.wait(self._every):
            self.sample()
