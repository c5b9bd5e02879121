"""The main program of one rank: joins its job, then serves the controller's calls."""

import contextlib
import faulthandler
import json
import os
import pkgutil
import select
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Client, Connection
from pathlib import Path

from enginegate.errors import INSTALL_HINT, CheckFailed, EngineOutOfMemory, GateError, SetupError, says_out_of_memory
from enginegate.launch import this_rank
from enginegate.launch.messages import ORDERS, SCRATCH, SECRET, Hello, Moved, Raised
from enginegate.launch.network import dial, listen_on, own_address
from enginegate.launch.process.progress import report_movement
from enginegate.launch.process.segments import announce_segments
from enginegate.launch.this_rank import import_ahead

_WRONG_SIZE = {
    False: "mpirun and mpi4py use different MPI libraries. Keep one MPI in the environment, or set MPI4PY_LIBMPI to "
    "mpirun's.",
    True: "this environment's MPI did not join srun's tasks. Give --mpi a type that it speaks: pmix for Open MPI, "
    "pmi2 for MPICH.",
}


def main(address: str | tuple[str, int], log_prefix: str, expected: int, in_mpi: bool, preload: list[str]) -> None:
    """`address` is a Unix socket's path, or under srun a host and port."""
    remote, secret = not isinstance(address, str), os.environ.pop(SECRET, "")
    announce_segments(Path(os.environ[SCRATCH]))
    rank, size = 0, 1
    if in_mpi:
        from mpi4py import MPI

        rank, size = MPI.COMM_WORLD.Get_rank(), MPI.COMM_WORLD.Get_size()
    elif remote and expected > 1:
        rank, size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_STEP_NUM_TASKS"])
    with Path(f"{log_prefix}.rank{rank}.log").open("ab") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    node = f" on {os.environ['SLURMD_NODENAME']}" if remote else ""
    print(f"rank {rank} of {size}, process {os.getpid()}{node}", flush=True)

    controller, sending = _reach(address, secret), threading.Lock()

    def send(message: object) -> None:
        with sending:
            controller.send(message)

    problem = None if size == expected else f"the world size is {size}, not {expected}: {_WRONG_SIZE[remote]}"
    listener = listen_on(own_address(controller)) if remote and rank == 0 and size > 1 else None
    send(Hello(rank, os.getpid(), problem, listener.getsockname() if listener else None))
    threading.Thread(target=_exit_with, args=(controller.fileno(),), daemon=True).start()
    threading.Thread(target=report_movement, args=(lambda: send(Moved()),), daemon=True).start()
    import_ahead(preload)

    if remote:
        this_rank.taken = this_rank.RankInfo(rank, size, own_address(controller), controller.recv(), listener)
    while (call := controller.recv()) is not None:
        try:
            send(pkgutil.resolve_name(call.function)(*call.arguments))
        except Exception as error:
            raised = _describe(error)
            traceback.print_exc()
            send(raised)
    # Tearing down torch and an engine takes seconds and can hang. MPI alone must say goodbye.
    if in_mpi:
        MPI.Finalize()
    os._exit(0)


def _reach(address: str | tuple[str, int], secret: str) -> Connection:
    if not isinstance(address, str):
        controller = dial(*address, secret)
        controller.send(None)
        return controller
    # The controller listens only once it has started us.
    for _ in range(600):
        with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
            return Client(address)
        time.sleep(0.1)
    return Client(address)


def _describe(error: Exception) -> Raised:
    explained = error if isinstance(error, GateError) else None
    if isinstance(error, ImportError):
        explained = SetupError(f"the worker cannot import what it needs: {error}. {INSTALL_HINT}")
    if type(error) is CheckFailed and says_out_of_memory(str(error)):  # a backend has quoted its engine's log
        explained = EngineOutOfMemory(str(error))
    return Raised(time.time(), f"{type(error).__name__}: {error}", explained)


def _exit_with(controller: int) -> None:
    """End this rank when the controller is gone, even in the middle of a call."""
    watch = select.poll()
    watch.register(controller, select.POLLRDHUP)
    watch.poll()
    time.sleep(2)  # our keeper ends us sooner, once it has noted the shared memory that we hold
    os._exit(1)


if __name__ == "__main__":
    main(**json.loads(os.environ[ORDERS]))
