"""A real Slurm of two nodes. srun listens on every interface, so it all lives in a network of loopback alone."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

CONFIG = """\
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
SlurmdParameters=config_overrides
MessageTimeout=60
MaxArraySize=3
GresTypes=gpu
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=6821 CPUs=4 Gres=gpu:2
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.2 Port=6822 CPUs=4 Gres=gpu:2
PartitionName=main Nodes=n1,n2 Default=YES State=UP
PartitionName=closed Nodes=n1,n2 State=DOWN
"""


class Cluster:
    def __init__(self, folder):
        self.folder, self.daemons, self.enter = folder, [], []

    def start(self):
        folder = self.folder
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, host=os.uname().nodename.partition(".")[0]))
        # Slurm hands out any device file as a GPU.
        (folder / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        munge = self._daemon("unshare", "--net", "munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        self.until((folder / "munge.socket").exists)
        self.enter = ["nsenter", f"--net=/proc/{munge.pid}/ns/net", "env", f"SLURM_CONF={folder}/slurm.conf"]
        self.ask("ip", "link", "set", "lo", "up")
        # With 127.0.0.1 alone, getaddrinfo holds that there is no IPv4.
        self.ask("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
        self._daemon(*self.enter, "slurmctld", "-D")
        for node in ("n1", "n2"):
            self._daemon(*self.enter, "slurmd", "-D", "-N", node)
        self.until(lambda: self.ask("sinfo", "-hN", "-p", "main", "-o", "%T", check=False).split() == ["idle"] * 2)

    def stop(self):
        try:
            if len(self.daemons) == 4:
                self.clear()
        finally:
            for daemon in reversed(self.daemons):
                daemon.terminate()
            for left in psutil.wait_procs(self.daemons, timeout=10)[1]:
                left.kill()

    def clear(self):
        if jobs := self.queue():
            self.ask("scancel", *jobs)
            self.until(lambda: not self.queue())

    def queue(self):
        return self.ask("squeue", "--noheader", "--array", "--format=%i").split()

    def ask(self, *command, check=True):
        done = subprocess.run([*self.enter, *map(str, command)], capture_output=True, text=True, timeout=600)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done.stdout

    def batch(self, *command, folder, asking=()):
        """Runs a command as a job on both nodes, and returns what it printed."""
        script, log = folder / "job.sh", folder / "job.log"
        script.write_text('#!/bin/sh\nexec "$@"\n')
        options = ["--parsable", "--nodes=2", *asking, f"--chdir={folder}", f"--output={log}"]
        job = self.ask("sbatch", *options, script, *command)
        self.until(lambda: job.strip() not in self.queue(), seconds=600)
        return log.read_text()

    def until(self, condition, seconds=240):
        deadline = time.monotonic() + seconds
        while not condition():
            alive = all(daemon.poll() is None for daemon in self.daemons)
            assert alive and time.monotonic() < deadline, (self.folder / "daemons.log").read_text()[-4000:]
            time.sleep(0.25)

    def _daemon(self, *command):
        with (self.folder / "daemons.log").open("a") as log:
            self.daemons.append(
                psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=self.folder)
            )
        return self.daemons[-1]


@pytest.fixture(scope="session")
def running_cluster(program):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{os.environ['PATH']}:/usr/sbin")
        for name in [name for name in os.environ if name.startswith(("SLURM", "SBATCH_", "SRUN_"))]:
            patch.delenv(name)
        for name in ("slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "ip"):
            program(name)
        if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
            required = os.environ.get("ENGINEGATE_REQUIRE_PROGRAMS")
            (pytest.fail if required else pytest.skip)("a network namespace takes root, with CAP_SYS_ADMIN")
        # Not under pytest's folder: sockets need short paths, and munged one that all may search.
        cluster = Cluster(Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp")))
        cluster.folder.chmod(0o755)
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()
            shutil.rmtree(cluster.folder)


@pytest.fixture
def cluster(running_cluster):
    yield running_cluster
    running_cluster.clear()


@pytest.fixture
def submit(cluster, tmp_path):
    """Starts `enginegate run --slurm` as on a login node."""
    started = []

    def submit(*arguments):
        command = [*cluster.enter, "env", "--default-signal=INT", sys.executable, "-m", "enginegate", "run", "--slurm"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.append(subprocess.Popen([*command, *map(str, arguments)], cwd=tmp_path, **pipes))
        return started[-1]

    yield submit
    for process in started:
        with process:
            process.kill()
