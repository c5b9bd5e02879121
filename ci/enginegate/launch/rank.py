"""The main program of one rank: joins its job, then serves the controller's calls."""

import contextlib
import faulthandler
import json
import os
import pickle
import pkgutil
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Client, Connection
from pathlib import Path

from enginegate.errors import (
    INSTALL_HINT,
    CheckFailed,
    EngineOutOfMemory,
    GateError,
    GpuFull,
    SetupError,
    says_out_of_memory,
)
from enginegate.launch import this_rank
from enginegate.launch.blame import is_ours, modules_passed
from enginegate.launch.messages import (
    ORDERS,
    SCRATCH,
    SECRET,
    STACKS_SIGNAL,
    Hello,
    Moved,
    Raised,
    WorkerCall,
    rank_log,
)
from enginegate.launch.network import dial, listen_on, own_address
from enginegate.launch.process.parent import wait_for_hangup
from enginegate.launch.process.progress import report_movement
from enginegate.launch.process.segments import announce_segments
from enginegate.launch.this_rank import import_ahead

_WRONG_SIZE_UNDER_MPIRUN = (
    "mpirun and mpi4py use different MPI libraries. Keep one MPI in the environment, or set MPI4PY_LIBMPI to mpirun's."
)
_WRONG_SIZE_UNDER_SRUN = (
    "this environment's MPI did not join srun's tasks. Give --mpi a type that it speaks: pmix for Open MPI, "
    "pmi2 for MPICH."
)
_CONNECT_TRIES = 600
"""A tenth of a second apart. The controller listens only once it has started us."""
_WAIT_FOR_REAPER_SECONDS = 2
"""Between the controller's death and our exit. Our reaper ends us sooner, once it has noted our shared memory."""


def main(address: str | tuple[str, int], log_prefix: str, expected: int, in_mpi: bool, preload: list[str]) -> None:
    """`address` is a Unix socket's path, or under srun a host and port. `expected` is the number of ranks."""
    under_srun = not isinstance(address, str)
    secret = os.environ.pop(SECRET, "")
    announce_segments(Path(os.environ[SCRATCH]))
    rank, size = _join_job(in_mpi, under_srun, expected)
    _write_output_to(rank_log(log_prefix, rank))
    node = f" on {os.environ['SLURMD_NODENAME']}" if under_srun else ""
    print(f"rank {rank} of {size}, process {os.getpid()}{node}", flush=True)

    controller = _connect(address, secret)
    sending = threading.Lock()

    def send(message: object) -> None:
        with sending:
            controller.send(message)

    listener = None
    meeting = None
    if under_srun and rank == 0 and size > 1:
        listener = listen_on(own_address(controller))
        meeting = listener.getsockname()
    send(Hello(rank, os.getpid(), _size_problem(size, expected, under_srun), meeting))
    threading.Thread(target=_exit_with_controller, args=(controller.fileno(),), daemon=True).start()
    threading.Thread(target=report_movement, args=(lambda: send(Moved()),), daemon=True).start()
    import_ahead(preload)

    if under_srun:
        welcome = controller.recv()
        this_rank.taken = this_rank.RankInfo(rank, size, own_address(controller), welcome, listener)
    _serve_calls(controller, send)
    # Tearing down torch and an engine takes seconds and can hang. MPI alone must say goodbye.
    if in_mpi:
        from mpi4py import MPI

        MPI.Finalize()
    os._exit(0)


def _join_job(in_mpi: bool, under_srun: bool, expected: int) -> tuple[int, int]:
    """Returns this process's rank, and the number of ranks."""
    if in_mpi:
        from mpi4py import MPI

        return MPI.COMM_WORLD.Get_rank(), MPI.COMM_WORLD.Get_size()
    if under_srun and expected > 1:
        return int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_STEP_NUM_TASKS"])
    return 0, 1


def _write_output_to(log: Path) -> None:
    """All output goes there, and so do the stacks after a crash or when the controller asks."""
    with log.open("ab") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    faulthandler.enable()
    faulthandler.register(STACKS_SIGNAL)


def _connect(address: str | tuple[str, int], secret: str) -> Connection:
    if not isinstance(address, str):
        controller = dial(*address, secret)
        controller.send(None)  # a reaper would send ReaperReady
        return controller
    for _ in range(_CONNECT_TRIES):
        with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
            return Client(address)
        time.sleep(0.1)
    return Client(address)


def _size_problem(size: int, expected: int, under_srun: bool) -> str | None:
    if size == expected:
        return None
    cause = _WRONG_SIZE_UNDER_SRUN if under_srun else _WRONG_SIZE_UNDER_MPIRUN
    return f"the world size is {size}, not {expected}: {cause}"


def _serve_calls(controller: Connection, send: Callable[[object], None]) -> None:
    """Answer each `WorkerCall`, until the controller sends None."""
    while True:
        message = controller.recv_bytes()
        try:
            call = _unpickled(message)
            if call is None:
                return
            send(pkgutil.resolve_name(call.function)(*call.arguments))
        except Exception as error:
            raised = _describe(error)
            traceback.print_exc()
            send(raised)


def _unpickled(message: bytes) -> WorkerCall | None:
    try:
        call: WorkerCall | None = pickle.loads(message)
    except (ImportError, AttributeError) as error:
        raise SetupError(
            f"the worker cannot load a value that was sent to it ({error}). Define its class or function in a module "
            "on PYTHONPATH, and not in a test file."
        ) from None
    return call


def _describe(error: Exception) -> Raised:
    explained = error if isinstance(error, GateError) else None
    if isinstance(error, ImportError):
        explained = SetupError(f"the worker cannot import what it needs: {error}. {INSTALL_HINT}")
    if says_out_of_memory(str(error)):  # a backend may have quoted its engine's log
        if type(error) is CheckFailed:
            explained = EngineOutOfMemory(str(error))
        elif type(error) is SetupError:
            explained = GpuFull(str(error))
    return Raised(time.time(), f"{type(error).__name__}: {error}", explained, is_ours(error), modules_passed(error))


def _exit_with_controller(link: int) -> None:
    """End this rank when the controller is gone, even in the middle of a call.

    `postmortem` knows this thread by the function's name.
    """
    wait_for_hangup(link)
    time.sleep(_WAIT_FOR_REAPER_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    main(**json.loads(os.environ[ORDERS]))
