"""Where a measurement is taken, whether the engine has its GPUs to itself, and the memory that it takes there."""

import functools
import threading
from collections.abc import Sequence

from enginegate.harness.context import CaseContext
from enginegate.harness.session import IDLE_GB
from enginegate.harness.speed.records import Key
from enginegate.harness.speed.workload import Workload
from enginegate.plan.machine import Gpu, Machine, used_memory_gb
from enginegate.report.runs import RunRecord, start_run


@functools.cache
def this_host() -> RunRecord:
    return start_run((), Machine())


def key_of(context: CaseContext, workload: Workload) -> Key:
    """What two measurements must share to be compared."""
    gpus = dict.fromkeys(context.placement.gpus)
    return Key(
        case=context.case.id,
        backend=context.session.backend.name,
        gpu=" and ".join(sorted({gpu.name for gpu in gpus})),
        gpus=len(gpus),
        cpu=this_host().cpu,
        cores=this_host().cores,
        server=_running_server(context),
        workload=workload,
    )


def others_on_gpus(context: CaseContext, look_now: bool) -> str:
    """Why an engine would not be alone on its GPUs. With `look_now` no worker of ours is alive, so all use counts."""
    if _running_server(context):  # it may well be the one that holds this host's GPU
        return ""
    for gpu in context.placement.gpus:
        held = max(context.session.occupied_gb.get(gpu.uuid, 0), used_memory_gb(gpu.uuid) if look_now else 0)
        if held > IDLE_GB:
            return f"other processes hold {held:.0f} GB of {gpu.uuid}, and their work would be in the timings"
    return ""


def _running_server(context: CaseContext) -> str:
    server = context.case.server
    if server and server.url and context.session.backend.uses_server:
        return server.url
    return ""


class Peak:
    """The most GPU memory that the driver has shown in use. It samples within a `with` block, and when asked."""

    def __init__(self, gpus: Sequence[Gpu], every: float = 0.02) -> None:
        self._uuids = {gpu.uuid for gpu in gpus}
        self._every = every
        self._done = threading.Event()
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
