"""Runs Slurm's commands, and finds the nodes and GPUs of the job that this process runs in."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from enginegate.errors import InputError, SetupError
from enginegate.launch.network import listen_on
from enginegate.launch.slurm.relay import on_host
from enginegate.launch.slurm.srun import Allocation, Srun
from enginegate.launch.slurm.survey import PREFIX
from enginegate.plan.machine import Gpu, Machine

ADDRESS_VARIABLE = "ENGINEGATE_ADDRESS"
"""Sets the address by which the other nodes reach this one."""
_ANSWER_SECONDS = 180
"""How long one of Slurm's commands may take."""
_NODES_LINE = re.compile(r"(?m)^\s+Nodes=(\S+) .*\bGRES=(.*)$")
"""In the details of a job, what it holds on some of its nodes."""
_GPU_COUNT = re.compile(r"(?:^|,)(?:gres[:/])?gpu(?::[^:,(]+)?:(\d+)(?=[(,]|$)")
"""In such a line, as in `gpu:h100:2(IDX:0-1),shard:8`."""


class SlurmRefused(SetupError):
    """One of Slurm's commands ran and failed. The message is its own."""


def ask(command: Sequence[str], environment: Mapping[str, str] = os.environ) -> str:
    """Run one of Slurm's commands, and return its output."""
    try:
        # In a session of its own, so that Ctrl-C cannot come between sbatch and the id that we need in order to cancel.
        done = subprocess.run(
            on_host(command),
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_ANSWER_SECONDS,
            start_new_session=True,
        )
    except OSError as error:
        raise SetupError(f"cannot run {command[0]} ({error.strerror}). Slurm's commands must be on PATH.") from None
    except subprocess.TimeoutExpired:
        raise SetupError(f"{command[0]} gave no answer in {_ANSWER_SECONDS} s.") from None
    if done.returncode:
        raise SlurmRefused(done.stderr.strip() or f"{command[0]} exited with {done.returncode}")
    return done.stdout


def with_other_nodes(local: Machine, mpi: str, shared: Sequence[Path]) -> Machine:
    """The machine that all the nodes of this Slurm job make up, or `local` itself if there are no others.

    Every node must see the `shared` folders.
    """
    here = os.environ.get("SLURMD_NODENAME")
    names = os.environ.get("SLURM_JOB_NODELIST")
    if not here or not names or names == here:
        return local
    if os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        raise InputError("srun has started several copies of enginegate. Start one: it calls srun itself.")
    others = [node for node in ask(["scontrol", "show", "hostnames", names]).split() if node != here]
    if not others:
        return local
    held = gpus_per_node()
    answers = _survey(Srun(tuple(others), gpus_per_node=held), shared)
    gpus_by_node = {here: local.gpus}
    for node in others:
        gpus_by_node[node] = tuple(Gpu(**gpu) for gpu in answers[node]["gpus"])
    # slurmd notes where each request to launch came from, which is this node as that one sees it.
    address = os.environ.get(ADDRESS_VARIABLE) or answers[others[0]]["controller"]
    try:
        listen_on(address).close()
    except SetupError as error:
        raise SetupError(f"{error} {ADDRESS_VARIABLE} sets the address.") from None
    return Allocation(
        gpus=tuple(gpu for gpus in gpus_by_node.values() for gpu in gpus),
        driver=local.driver,
        cuda=local.cuda,
        nodes=(here, *others),
        address=address,
        mpi=mpi,
        homes={gpu.uuid: node for node, gpus in gpus_by_node.items() for gpu in gpus},
        gpus_per_node=held,
    )


def gpus_per_node() -> int:
    """How many GPUs this job holds on each of its nodes, however it asked for them."""
    job = os.environ.get("SLURM_JOB_ID")
    if not job:
        return 0
    # One task of an array has the id of the whole array, for which all its tasks are listed.
    records = re.split(r"(?m)^(?=JobId=)", ask(["scontrol", "--details", "show", "job", job]))
    own = "".join(record for record in records if record.startswith(f"JobId={job} "))
    counts = {nodes: sum(map(int, _GPU_COUNT.findall(held))) for nodes, held in _NODES_LINE.findall(own)}
    if len(set(counts.values())) > 1:
        shares = ", ".join(f"{count} on {nodes}" for nodes, count in counts.items())
        raise InputError(
            f"this job's GPUs are spread unevenly ({shares}), and srun cannot be relied on to give a step all of them. "
            "Ask for the same number on each node, with --gres=gpu:N or --gpus-per-node."
        )
    return max(counts.values(), default=0)


def _survey(launcher: Srun, shared: Sequence[Path]) -> dict[str, dict[str, Any]]:
    """What `survey.py` says on each node. Refuses a node that cannot see a shared folder."""
    lines = _run_survey(launcher, shared)
    answers = [json.loads(line.partition(PREFIX)[2]) for line in lines if PREFIX in line]
    by_node = {answer["node"]: answer for answer in answers}
    for node in launcher.nodes:
        if node not in by_node:
            raise SetupError(f"{node} did not describe itself. srun printed: {' '.join(lines) or 'nothing'}")
        if problem := by_node[node].get("problem"):
            raise SetupError(f"on {node}, {problem}")
        if unseen := by_node[node]["unseen"]:
            raise SetupError(
                f"{node} cannot see {Path(unseen[0]).parent}. Put --out and ENGINEGATE_CACHE on a shared filesystem."
            )
    return by_node


def _run_survey(launcher: Srun, shared: Sequence[Path]) -> list[str]:
    """Has the nodes look for a temporary file in each shared folder. Returns the lines that srun printed."""
    with contextlib.ExitStack() as stack:
        try:
            for folder in shared:
                folder.mkdir(parents=True, exist_ok=True)
            files = [stack.enter_context(tempfile.NamedTemporaryFile(dir=folder.absolute())).name for folder in shared]
            command = launcher.command([sys.executable, "-m", "enginegate.launch.slurm.survey", *files])
            return ask(command, launcher.environment(os.environ)).splitlines()
        except OSError as error:
            raise InputError(f"cannot write to {error.filename} ({error.strerror}).") from None
        except SlurmRefused as error:
            raise SetupError(f"cannot run {sys.executable} on {', '.join(launcher.nodes)}:\n{error}") from None
