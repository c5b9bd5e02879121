"""What the ranks in these tests are made to do."""

import _posixshmem
import contextlib
import ctypes
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil


def total(value):
    from mpi4py import MPI

    print("hello from", MPI.COMM_WORLD.Get_rank())
    return MPI.COMM_WORLD.Get_rank(), MPI.COMM_WORLD.allreduce(value)


def misbehave(how):
    from mpi4py import MPI

    if MPI.COMM_WORLD.Get_rank() == 1:
        if how == "raise":
            raise ValueError("planted")
        if how == "hang":
            time.sleep(60)
        os.kill(os.getpid(), getattr(signal, how))
    MPI.COMM_WORLD.Barrier()


def stop_self():
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGSTOP)).start()


def exhaust_memory():
    from mpi4py import MPI

    if MPI.COMM_WORLD.Get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**27, -1))
        bytearray(2**30)
    MPI.COMM_WORLD.Barrier()


def work(steps):
    """Slow, and says nothing."""
    for _ in range(steps):
        time.sleep(0.6)
        time.sleep(0.6)
    return "done"


def block_the_exit():
    os._exit = lambda _: time.sleep(60)


def litter():
    """All that a careless engine could leave: shared memory, and a disguised orphan that ignores TERM."""
    script = """if True:
        import os, signal, socket, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        server = socket.create_server(("127.0.0.1", 0))
        if not os.fork():
            print(os.getpid(), server.getsockname()[1], flush=True)
            time.sleep(60)
    """
    child = subprocess.Popen(
        [sys.executable, "-S", "-c", script], env={}, start_new_session=True, stdout=subprocess.PIPE
    )
    orphan, port = map(int, child.stdout.readline().split())
    handle, segment = tempfile.mkstemp(dir="/dev/shm")
    os.write(handle, b"x")
    system_v = ctypes.CDLL(None).shmget(0, 4096, 0o1600)
    folders = [os.environ["ENGINEGATE_SCRATCH"], f"/dev/shm/{Path(os.environ['ENGINEGATE_SCRATCH']).name}"]
    return {
        "pids": [os.getpid(), os.getppid(), orphan],
        "port": port,
        "paths": [segment, *folders],
        "system_v": system_v,
    }


def make_segments_and_die(name):
    """Nothing holds them open, so the reaper's own watch has no way to tell whose they are."""
    reaper = next(p for p in psutil.Process().parents() if "enginegate.launch.process.reaper" in p.cmdline())
    reaper.suspend()
    Path(f"/dev/shm/{name}-file").write_text("x")
    os.close(_posixshmem.shm_open(f"/{name}-posix", os.O_CREAT | os.O_RDWR, mode=0o600))
    Path(f"/dev/shm/{name}-foreign").write_text("x")
    reaper.resume()
    os.kill(os.getpid(), signal.SIGKILL)


def leftovers(made):
    """What is still there of `litter`."""
    left = [pid for pid in made["pids"] if psutil.pid_exists(pid) and _state(pid) not in (None, psutil.STATUS_ZOMBIE)]
    left += [path for path in made["paths"] if Path(path).exists()]
    left += [
        row for row in Path("/proc/sysvipc/shm").read_text().splitlines() if row.split()[1] == str(made["system_v"])
    ]
    try:
        socket.create_server(("127.0.0.1", made["port"])).close()
    except OSError:
        left.append(f"port {made['port']}")
    return left


def _state(pid):
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status()


def run_a_program_that_spawns(as_server):
    """As trtllm-serve and trtllm-bench start their workers. Returns what the spawned worker computed."""
    from enginegate.launch.mpirun import find_mpirun, without_outer_job

    environment = find_mpirun().environment(os.environ) if as_server else without_outer_job(os.environ)
    code = "import mpi4py.futures as f\nwith f.MPIPoolExecutor(1) as pool: print(pool.submit(abs, -7).result())"
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=30)
    return done.stdout.strip() or done.stderr
