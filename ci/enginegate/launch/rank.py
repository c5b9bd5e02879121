"""The main program of one rank: joins the MPI job, then serves the controller's calls."""

import contextlib
import faulthandler
import gc
import importlib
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

from enginegate.errors import INSTALL_HINT, GateError, SetupError
from enginegate.launch.messages import ORDERS, Hello, Moved, Raised
from enginegate.launch.progress import report_movement


def main(address: str, log_prefix: str, expected: int, in_mpi: bool, preload: list[str]) -> None:
    rank, size = 0, 1
    if in_mpi:
        from mpi4py import MPI

        rank, size = MPI.COMM_WORLD.Get_rank(), MPI.COMM_WORLD.Get_size()
    with Path(f"{log_prefix}.rank{rank}.log").open("ab") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    print(f"rank {rank} of {size}, process {os.getpid()}", flush=True)

    controller, sending = _reach(address), threading.Lock()

    def send(message: object) -> None:
        with sending:
            controller.send(message)

    problem = None
    if size != expected:
        problem = (
            f"the world size is {size}, not {expected}: mpirun and mpi4py use different MPI libraries. "
            "Keep one MPI in the environment, or set MPI4PY_LIBMPI to mpirun's."
        )
    send(Hello(rank, os.getpid(), problem))
    threading.Thread(target=_exit_with, args=(controller.fileno(),), daemon=True).start()
    threading.Thread(target=report_movement, args=(lambda: send(Moved()),), daemon=True).start()
    # Imports make a million objects that live for ever. Sweeping them again at every unload costs seconds.
    gc.disable()
    for module in preload:
        try:
            importlib.import_module(module)
        except Exception:  # only a head start: the first call meets the same error and reports it
            traceback.print_exc()
    gc.freeze()
    gc.enable()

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


def _reach(address: str) -> Connection:
    """The controller listens only once it has started us."""
    for _ in range(600):
        with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
            return Client(address)
        time.sleep(0.1)
    return Client(address)


def _describe(error: Exception) -> Raised:
    explained = error if isinstance(error, GateError) else None
    if isinstance(error, ImportError):
        explained = SetupError(f"the worker cannot import what it needs: {error}. {INSTALL_HINT}")
    return Raised(time.time(), f"{type(error).__name__}: {error}", explained)


def _exit_with(controller: int) -> None:
    """End this rank when the controller is gone, even in the middle of a call."""
    watch = select.poll()
    watch.register(controller, select.POLLRDHUP)
    watch.poll()
    os._exit(1)


if __name__ == "__main__":
    main(**json.loads(os.environ[ORDERS]))
