"""The job arrays of one run: submitting them, waiting for them, and cancelling them by id."""

import contextlib
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from enginegate.errors import InputError, SetupError
from enginegate.launch.process.signals import handle_stop_signals, interrupted_by, restore_handlers
from enginegate.launch.slurm.allocation import SlurmRefused, ask

GONE = "GONE"
"""Slurm has forgotten the job, and keeps no accounts."""
ENDINGS = {
    "COMPLETED": "ended",
    "FAILED": "failed",
    "CANCELLED": "was cancelled",
    "TIMEOUT": "reached its time limit",
    "PREEMPTED": "was preempted",
    "NODE_FAIL": "lost a node",
    "BOOT_FAIL": "got a node that did not boot",
    "OUT_OF_MEMORY": "ran out of memory",
    "DEADLINE": "missed the deadline given to sbatch",
    "REVOKED": "was revoked",
    GONE: "left the queue",
}
"""The states in which a task is over, each as a message puts it."""
_UNREACHABLE = r"(?i)unable to contact|timed out|configuration (source|file)|authentication"
"""What sbatch says when the fault is the cluster's and not the request's."""
_SCRIPT = Path(__file__).with_name("shard.sh")
_SHORTEST_PAUSE = 1.0
_LONGEST_PAUSE = 30.0
"""Between two questions to a controller that all users share. Slurm remembers a finished job for 300 s."""
_PAUSES_IN_TIME_WAITED = 20
"""Within those bounds, a pause is the time that we have waited so far divided by this."""
_OUTAGE_SECONDS = 1800.0
"""How long Slurm may fail to answer before the run is stopped."""
_LEAVING_SECONDS = 120.0
"""How long cancelled shards get to write their reports."""


@dataclass
class ArrayTask:
    """The job of one shard, as Slurm last described it."""

    shard: int
    job: str
    """As Slurm's commands take it, such as 4711_2."""
    state: str = "PENDING"
    reason: str = ""
    """Why it waits, or last waited."""
    cancelled_by_us: bool = False

    @property
    def over(self) -> bool:
        return self.state in ENDINGS


def require_commands() -> None:
    """Raise unless the commands of Slurm that we need are on PATH."""
    if missing := [name for name in ("sbatch", "squeue", "scancel") if not shutil.which(name)]:
        raise SetupError(f"--slurm needs {', '.join(missing)} on PATH. Use a login node, or load the Slurm module.")


def log_of(folder: Path, shard: int) -> Path:
    """Where Slurm writes the output of a shard's job."""
    return folder / f"{shard}.slurm.log"


class Arrays:
    """Submits the job arrays of one run, and keeps the state of each of their tasks."""

    def __init__(self, folder: Path) -> None:
        """Shard I reports to `folder`/I."""
        self._folder = folder.absolute()
        self.tasks: list[ArrayTask] = []

    def submit(
        self, shards: Sequence[int], count: int, options: Sequence[str], module: str, rest: Sequence[str]
    ) -> str:
        """Each task runs `python -m MODULE run` for its shard of `count`, with `rest`. Returns the array's id."""
        escaped_folder = str(self._folder).replace("%", "%%")
        log = f"{escaped_folder}/%a.slurm.log"
        # A preempted job that began again would wipe its report, and could keep us waiting for ever.
        ours = ["--parsable", "--no-requeue", f"--array={','.join(map(str, shards))}", f"--output={log}"]
        command = ["sbatch", "--job-name=enginegate", "--export=ALL", *options, *ours, str(_SCRIPT)]
        environment = _without("SBATCH_WAIT", "SBATCH_CLUSTERS", "SBATCH_ERROR", "SLURM_CLUSTERS")
        try:
            answer = ask([*command, sys.executable, module, str(count), str(self._folder), *rest], environment)
        except SlurmRefused as error:
            kind = SetupError if re.search(_UNREACHABLE, str(error)) else InputError
            raise kind(f"sbatch refused {' '.join(options)}:\n{error}") from None
        found = re.search(r"(?m)^(\d+)(;\S+)?$", answer)
        if not found:
            raise SetupError(f"sbatch gave no job id. It printed: {answer.strip() or 'nothing'}")
        array = found[1]
        self.tasks += [ArrayTask(shard, f"{array}_{shard}") for shard in shards]
        return array

    @property
    def live(self) -> list[str]:
        """The ids of the arrays that have a task left."""
        return list(dict.fromkeys(task.job.partition("_")[0] for task in self.tasks if not task.over))

    def refresh(self) -> list[ArrayTask]:
        """Ask Slurm for the state of each task. Returns the tasks that have changed."""
        rows = self._queue()
        if forgotten := [task.job for task in self.tasks if not task.over and task.job not in rows]:
            rows = _accounts(forgotten) | rows
        changed = []
        for task in self.tasks:
            state, reason = rows.get(task.job, (GONE, ""))
            if state != "PENDING" or reason == "None":
                reason = task.reason
            if not task.over and (state, reason) != (task.state, task.reason):
                task.state = state
                task.reason = reason
                changed.append(task)
        return changed

    def cancel(self) -> None:
        if self.live:
            ask(["scancel", "--quiet", *self.live], _without("SCANCEL_", "SLURM_CLUSTERS"))
        for task in self.tasks:
            if not task.over:
                task.cancelled_by_us = True

    def _queue(self) -> dict[str, tuple[str, str]]:
        """The state and reason of each task, by its id.

        squeue also lists the jobs that ended in the last minutes, so no accounting is needed.
        """
        command = ["squeue", "--noheader", "--array", "--states=all", f"--jobs={','.join(self.live)}"]
        try:
            answer = ask([*command, "--format=%i|%T|%r"], _without("SQUEUE_", "SLURM_CLUSTERS"))
        except SlurmRefused as error:
            if "Invalid job id" in str(error):
                return {}
            raise
        return {job: (state, reason) for job, state, reason in re.findall(r"(?m)^(\d+_\d+)\|(\w+)\|(.*)$", answer)}


class Waiting:
    """Waits for a run's arrays, and cancels what is left of them when its block ends.

    Within the block a signal is only noted, so none can come between a submission and the record of its id.
    """

    def __init__(self, arrays: Arrays, deadline: float | None, say: Callable[[str], None]) -> None:
        self._arrays = arrays
        self._deadline = deadline
        self._say = say
        self._began = time.monotonic()
        self._signals_seen = 0
        self.stopped: str | None = None
        """Why the wait was cut short, if it was."""

    def __enter__(self) -> "Waiting":
        self._previous_handlers = handle_stop_signals(self._note_signal)
        return self

    def __exit__(self, *_: Any) -> None:
        try:
            if self._arrays.live:
                self._cancel()
        finally:
            restore_handlers(self._previous_handlers)

    def wait(self) -> None:
        """Report each change of a task, until all are over or the wait is stopped."""
        answered = time.monotonic()
        while self._arrays.live and not self.stopped:
            try:
                for task in self._arrays.refresh():
                    self._say(_news(task))
                answered = time.monotonic()
            except SetupError as error:  # jobs outlive a restart of the controller, and so should we
                self._say(f"squeue failed: {error}")
                if time.monotonic() - answered > _OUTAGE_SECONDS:
                    self.stopped = f"Slurm has not answered for {_OUTAGE_SECONDS / 60:g} minutes"
            self._pause()

    def _pause(self) -> None:
        waited = time.monotonic() - self._began
        pause = min(max(_SHORTEST_PAUSE, waited / _PAUSES_IN_TIME_WAITED), _LONGEST_PAUSE)
        until = time.monotonic() + pause
        while self._arrays.live and not self.stopped and time.monotonic() < until:
            time.sleep(0.1)
            if self._deadline and time.monotonic() - self._began > self._deadline:
                self.stopped = f"the run reached its deadline of {self._deadline:g} s"

    def _cancel(self) -> None:
        """Cancel the arrays, then wait for the shards to write their reports, unless a further signal comes."""
        jobs = " ".join(self._arrays.live)
        signals_before = self._signals_seen
        until = time.monotonic() + _LEAVING_SECONDS
        try:
            self._arrays.cancel()
        except SetupError as error:
            self._say(f"could not cancel: {error}\nRun `scancel {jobs}` when Slurm answers again.")
            return
        try:
            while self._arrays.live and self._signals_seen == signals_before and time.monotonic() < until:
                time.sleep(0.5)
                self._arrays.refresh()
        except SetupError as error:
            self._say(f"squeue failed: {error}")
        self._say(f"cancelled job {jobs}")

    def _note_signal(self, number: int, _: object) -> None:
        self._signals_seen += 1
        self.stopped = self.stopped or interrupted_by(number)


def _news(task: ArrayTask) -> str:
    """The line that tells the user a task's state."""
    # A job fails whenever its exit code is not 0, and only its report knows what that means.
    state = "ended" if task.state == "FAILED" else ENDINGS.get(task.state, f"is {task.state.lower()}")
    news = f"shard {task.shard} (job {task.job}) {state}"
    if task.state == "PENDING" and task.reason:
        news += f" ({task.reason})"
    return news


def _accounts(jobs: Sequence[str]) -> dict[str, tuple[str, str]]:
    """How these tasks ended, in the form of `Arrays._queue`, if the cluster keeps accounts."""
    with contextlib.suppress(SetupError):
        answer = ask(["sacct", "-X", "--noheader", "--parsable2", "--format=JobID,State", f"--jobs={','.join(jobs)}"])
        return {job: (state, "") for job, state in re.findall(r"(?m)^(\d+_\d+)\|(\w+)", answer) if state in ENDINGS}
    return {}


def _without(*prefixes: str) -> dict[str, str]:
    """Our environment less some variables. A user's defaults, such as SQUEUE_PARTITION, would hide our jobs from us."""
    return {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
