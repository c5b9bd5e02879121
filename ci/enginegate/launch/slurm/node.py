"""The program of each task that srun starts: the keeper of one rank on its node.

It does there what the controller cannot do from afar. It reports progress, passes on a request for stacks, and ends
all that the rank started when the controller hangs up or dies.
"""

import contextlib
import json
import os
import shutil
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from enginegate.launch.messages import NODE_ORDERS, SECRET, Ended, ReaperReady, scratch_variables
from enginegate.launch.network import dial
from enginegate.launch.process.postmortem import kills_for_memory
from enginegate.launch.process.progress import SAMPLE_SECONDS, usage_of
from enginegate.launch.process.reaper import Reaper, descendants
from enginegate.launch.process.tree import await_gpu_release, private_folders


class NodeRank:
    def __init__(self, controller: Connection, log: Path) -> None:
        self._controller, self._log, self._sending = controller, log, threading.Lock()
        self._kills = kills_for_memory()
        self.pids: set[int] = set()
        """Every process that was seen here."""

    def run(self, command: list[str], environment: dict[str, str]) -> int:
        # MPI reaches Slurm through this socket.
        keeper = Reaper(command, environment, inherited=_open_descriptor(environment.get("PMI_FD", "")))
        try:
            threading.Thread(target=self._report, daemon=True).start()
            with contextlib.suppress(EOFError, OSError):  # the controller has hung up
                while keeper.watch(self._controller.fileno()):
                    _ask_for_stacks(self._controller.recv())
                self._flush_log()
                self._tell(Ended(keeper.status, kills_for_memory() - self._kills))
        finally:
            keeper.end()
        # As a shell would put it, since srun prints this.
        return 0 if keeper.status is None else keeper.status if keeper.status >= 0 else 128 - keeper.status

    def _report(self) -> None:
        last = None
        with contextlib.suppress(OSError):
            while True:
                time.sleep(SAMPLE_SECONDS)
                processes, logged = descendants(), self._flush_log()
                self.pids |= {process.pid for process in processes}
                usage = usage_of(processes)
                if (usage := usage._replace(traffic=usage.traffic + logged)) != last:
                    self._tell(last := usage)

    def _flush_log(self) -> int:
        """Returns its size. A network filesystem may otherwise keep the last lines from the controller."""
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
            with contextlib.suppress(psutil.Error):
                process.resume()
                process.send_signal(signal.SIGUSR1)


def _open_descriptor(number: str) -> list[int]:
    """The variable may be an outer step's."""
    return [int(number)] if number.isdigit() and Path("/proc/self/fd", number).exists() else []


def main(command: list[str], address: tuple[str, int], name: str, log_prefix: str, gpus: list[list[str]]) -> int:
    rank, node = int(os.environ["SLURM_PROCID"]), os.environ["SLURMD_NODENAME"]
    try:
        controller = dial(*address, os.environ[SECRET])
        controller.send(ReaperReady(rank))
    except (EOFError, OSError) as error:
        sys.exit(f"{node} cannot reach the controller at {address[0]} ({error}). ENGINEGATE_ADDRESS sets the address.")
    task, folders = NodeRank(controller, Path(f"{log_prefix}.rank{rank}.log")), private_folders(f"{name}-{rank}")
    own = scratch_variables(folders[0]) | {"CUDA_VISIBLE_DEVICES": ",".join(gpus[rank])}
    try:
        folders[0].mkdir(0o700)
        return task.run(command, dict(os.environ) | own)
    except OSError as error:
        with contextlib.suppress(OSError):
            controller.send(Ended(127, 0))
        sys.exit(f"cannot start {command[0]} on {node}: {error}")
    finally:
        shutil.rmtree(folders[0], ignore_errors=True)
        await_gpu_release(task.pids if gpus[rank] else set())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], **json.loads(os.environ.pop(NODE_ORDERS))))
