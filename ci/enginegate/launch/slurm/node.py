"""The program of each task that srun starts: the reaper of one rank on its node.

It does there what the controller cannot do from afar. It reports progress, passes on a request for stacks, and ends
all that the rank started when the controller hangs up or dies.
"""

import contextlib
import json
import os
import shutil
import sys
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path

from enginegate.launch.messages import NODE_ORDERS, SECRET, Ended, ReaperReady, rank_log, scratch_variables
from enginegate.launch.network import dial
from enginegate.launch.process.postmortem import kills_for_memory, request_stacks
from enginegate.launch.process.progress import SAMPLE_SECONDS, usage_of
from enginegate.launch.process.reaper import NOT_STARTED, Reaper, descendants
from enginegate.launch.process.tree import await_gpu_release, private_folders
from enginegate.launch.slurm.relay import shell_status


class NodeRank:
    """Runs one rank under a `Reaper`, and keeps the controller informed of it."""

    def __init__(self, controller: Connection, log: Path) -> None:
        self._controller = controller
        self._log = log
        self._sending = threading.Lock()
        self._kills_before = kills_for_memory()
        self.pids: set[int] = set()
        """Every process that was seen here."""

    def run(self, command: list[str], environment: dict[str, str]) -> int:
        """Returns the task's exit status, once the command and all that it started have ended."""
        # MPI reaches Slurm through this socket.
        reaper = Reaper(command, environment, inherited=_open_descriptor(environment.get("PMI_FD", "")))
        try:
            threading.Thread(target=self._report_usage, daemon=True).start()
            with contextlib.suppress(EOFError, OSError):  # the controller has hung up
                while reaper.watch(self._controller.fileno()):
                    _ask_for_stacks(self._controller.recv())
                self._flush_log()
                self._tell(Ended(reaper.status, kills_for_memory() - self._kills_before))
        finally:
            reaper.end()
        return shell_status(reaper.status or 0)

    def _report_usage(self) -> None:
        last = None
        with contextlib.suppress(OSError):
            while True:
                time.sleep(SAMPLE_SECONDS)
                processes = descendants()
                log_size = self._flush_log()
                self.pids |= {process.pid for process in processes}
                usage = usage_of(processes)
                usage = usage._replace(traffic=usage.traffic + log_size)
                if usage != last:
                    self._tell(usage)
                    last = usage

    def _flush_log(self) -> int:
        """Flush the log and return its size. A network filesystem may otherwise hide its last lines."""
        with contextlib.suppress(OSError), self._log.open("rb") as log:
            os.fsync(log)
            return os.fstat(log.fileno()).st_size
        return 0

    def _tell(self, message: object) -> None:
        with self._sending:
            self._controller.send(message)


def _ask_for_stacks(pid: int) -> None:
    for process in descendants():
        if process.pid == pid:
            request_stacks(process)


def _open_descriptor(number: str) -> list[int]:
    """The descriptor of this number, if it is open here. The variable that gave it may be an outer step's."""
    if number.isdigit() and Path("/proc/self/fd", number).exists():
        return [int(number)]
    return []


def main(command: list[str], address: tuple[str, int], name: str, log_prefix: str, gpus: list[list[str]]) -> int:
    """`gpus` has, for each rank, the UUIDs that it may see."""
    rank = int(os.environ["SLURM_PROCID"])
    node = os.environ["SLURMD_NODENAME"]
    try:
        controller = dial(*address, os.environ[SECRET])
        controller.send(ReaperReady(rank))
    except (EOFError, OSError) as error:
        sys.exit(f"{node} cannot reach the controller at {address[0]} ({error}). ENGINEGATE_ADDRESS sets the address.")
    task = NodeRank(controller, rank_log(log_prefix, rank))
    scratch, _ = private_folders(f"{name}-{rank}")
    variables = scratch_variables(scratch) | {"CUDA_VISIBLE_DEVICES": ",".join(gpus[rank])}
    try:
        scratch.mkdir(0o700)
        return task.run(command, dict(os.environ) | variables)
    except OSError as error:
        with contextlib.suppress(OSError):
            controller.send(Ended(NOT_STARTED, kills_for_memory=0))
        sys.exit(f"cannot start {command[0]} on {node}: {error}")
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        if gpus[rank]:
            await_gpu_release(task.pids)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], **json.loads(os.environ.pop(NODE_ORDERS))))
