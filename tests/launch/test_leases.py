"""Real locks between real processes, over a described machine."""

import errno
import fcntl
import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import psutil
import pytest

from enginegate.errors import SetupError
from enginegate.harness import gpus
from enginegate.launch.leases import Leases
from enginegate.plan.machine import Gpu, Machine
from enginegate.plan.placement import Placement

MACHINE = Machine((Gpu("GPU-0a", "H100", 80, 90), Gpu("MIG-GPU-1b/1/0", "H100 MIG 2g.20gb", 20, 90)))
HOLDER = """if True:
    import pathlib, sys
    from enginegate.launch.leases import Leases
    from enginegate.launch.process.tree import ProcessTree
    Leases().take_free(["GPU-0a"])
    tree = ProcessTree(["sleep", "60"], {"PATH": "/usr/bin:/bin"}, pathlib.Path("log"))
    print(tree.members()[0].pid, flush=True)
    sys.stdin.read()
"""


def take(leases, count, before_waiting=lambda: pytest.fail("a GPU was free")):
    def place(machine):
        return Placement(machine.gpus[:count] if len(machine.gpus) >= count else ())

    return [gpu.uuid for gpu in gpus.lease(leases, MACHINE, place, before_waiting).gpus]


@pytest.fixture
def leases(tmp_path, monkeypatch):
    monkeypatch.setenv("ENGINEGATE_LEASES", str(tmp_path / "leases"))
    leases = Leases()
    yield leases
    leases.keep_only(())


@pytest.fixture
def holder(leases, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER], cwd=tmp_path, **pipes) as holder:
        holder.worker = int(holder.stdout.readline())
        yield holder


def test_a_second_run_takes_the_free_gpu(leases, holder):
    assert take(leases, 1) == leases.held == ["MIG-GPU-1b/1/0"]


def test_a_run_holds_no_more_than_it_needs(leases):
    assert take(leases, 1) == leases.held == ["GPU-0a"]


def test_a_run_waits_empty_handed_until_a_killed_holders_workers_are_gone(leases, holder):
    worker, other, seen = psutil.Process(holder.worker), Leases(), []

    def kill_when_nothing_is_held():
        while not other.held:
            other.take_free(["MIG-GPU-1b/1/0"])
        seen.append(other.held)
        other.keep_only(())
        holder.kill()

    assert len(take(leases, 2, threading.Thread(target=kill_when_nothing_is_held).start)) == 2
    assert seen
    assert not worker.is_running()


def test_too_little_shared_memory_is_said_before_nccl_meets_it(leases, monkeypatch):
    monkeypatch.setattr(gpus.shutil, "disk_usage", lambda _: SimpleNamespace(free=64 * 2**20))
    assert take(leases, 1)
    with pytest.raises(SetupError, match=r"64 MB free.*--shm-size"):
        take(leases, 2)


def test_a_lease_can_be_taken_on_nfs(leases, monkeypatch):
    """There flock is a lock on all of a file's bytes, as lockf's is here."""
    monkeypatch.setattr(fcntl, "flock", fcntl.lockf)
    assert take(leases, 1) == ["GPU-0a"]
    assert (leases.folder / "GPU-0a.lock").stat().st_mode & 0o002, "another user could not open it for writing"


def test_a_filesystem_without_locks_is_explained(leases, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.raises(SetupError, match=r"No locks available.*ENGINEGATE_LEASES"):
        take(leases, 1)
