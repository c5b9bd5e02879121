"""The job arrays of one run: submitting them, waiting for them, and cancelling them by id."""

import contextlib
import os
import re
import shutil
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from enginegate.errors import InputError, SetupError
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
_UNREACHABLE = r"(?i)unable to contact|timed out|configuration (source|file)|authentication"
_SCRIPT = Path(__file__).with_name("shard.sh")


@dataclass
class ArrayTask:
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
    if missing := [name for name in ("sbatch", "squeue", "scancel") if not shutil.which(name)]:
        raise SetupError(f"--slurm needs {', '.join(missing)} on PATH. Use a login node, or load the Slurm module.")


def log_of(folder: Path, shard: int) -> Path:
    return folder / f"{shard}.slurm.log"


class Arrays:
    def __init__(self, folder: Path) -> None:
        """Shard I reports to `folder`/I."""
        self._folder = folder.absolute()
        self.tasks: list[ArrayTask] = []

    def submit(
        self, shards: Sequence[int], count: int, options: Sequence[str], python: str, rest: Sequence[str]
    ) -> str:
        """Each task runs `enginegate run` for its shard of `count`, with `rest`. Returns the array's id."""
        log = f"{str(self._folder).replace('%', '%%')}/%a.slurm.log"
        # A preempted job that began again would wipe its report, and could keep us waiting for ever.
        ours = ["--parsable", "--no-requeue", f"--array={','.join(map(str, shards))}", f"--output={log}"]
        command = ["sbatch", "--job-name=enginegate", "--export=ALL", *options, *ours, str(_SCRIPT)]
        environment = _without("SBATCH_WAIT", "SBATCH_CLUSTERS", "SBATCH_ERROR", "SLURM_CLUSTERS")
        try:
            answer = ask([*command, python, str(count), str(self._folder), *rest], environment)
        except SlurmRefused as error:
            kind = SetupError if re.search(_UNREACHABLE, str(error)) else InputError
            raise kind(f"sbatch refused {' '.join(options)}:\n{error}") from None
        if not (found := re.search(r"(?m)^(\d+)(;\S+)?$", answer)):
            raise SetupError(f"sbatch gave no job id. It printed: {answer.strip() or 'nothing'}")
        self.tasks += [ArrayTask(shard, f"{found[1]}_{shard}") for shard in shards]
        return found[1]

    @property
    def live(self) -> list[str]:
        """The ids of the arrays that have a task left."""
        return list(dict.fromkeys(task.job.partition("_")[0] for task in self.tasks if not task.over))

    def refresh(self) -> list[ArrayTask]:
        """Returns the tasks that have changed."""
        rows = self._queue()
        if forgotten := [task.job for task in self.tasks if not task.over and task.job not in rows]:
            rows = _accounts(forgotten) | rows
        changed = []
        for task in self.tasks:
            state, reason = rows.get(task.job, (GONE, ""))
            reason = reason if state == "PENDING" and reason != "None" else task.reason
            if not task.over and (state, reason) != (task.state, task.reason):
                task.state, task.reason = state, reason
                changed.append(task)
        return changed

    def cancel(self) -> None:
        if self.live:
            ask(["scancel", "--quiet", *self.live], _without("SCANCEL_", "SLURM_CLUSTERS"))
        for task in self.tasks:
            task.cancelled_by_us |= not task.over

    def _queue(self) -> dict[str, tuple[str, str]]:
        """squeue also lists the jobs that ended in the last minutes, so no accounting is needed."""
        command = ["squeue", "--noheader", "--array", "--states=all", f"--jobs={','.join(self.live)}"]
        try:
            answer = ask([*command, "--format=%i|%T|%r"], _without("SQUEUE_", "SLURM_CLUSTERS"))
        except SlurmRefused as error:
            if "Invalid job id" in str(error):
                return {}
            raise
        return {job: (state, reason) for job, state, reason in re.findall(r"(?m)^(\d+_\d+)\|(\w+)\|(.*)$", answer)}


def _accounts(jobs: Sequence[str]) -> dict[str, tuple[str, str]]:
    with contextlib.suppress(SetupError):
        answer = ask(["sacct", "-X", "--noheader", "--parsable2", "--format=JobID,State", f"--jobs={','.join(jobs)}"])
        return {job: (state, "") for job, state in re.findall(r"(?m)^(\d+_\d+)\|(\w+)", answer) if state in ENDINGS}
    return {}


def _without(*prefixes: str) -> dict[str, str]:
    """A user's defaults, such as SQUEUE_PARTITION, would hide our jobs from us."""
    return {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}


_LONGEST_PAUSE = 30.0
"""Between two questions to a controller that all users share. Slurm remembers a finished job for 300 s."""
_OUTAGE_SECONDS = 1800.0
_LEAVING_SECONDS = 120.0


class Waiting:
    """Within the block a signal is only noted, so none can come between a submission and the record of its id."""

    def __init__(self, arrays: Arrays, deadline: float | None, say: Callable[[str], None]) -> None:
        self._arrays, self._deadline, self._say = arrays, deadline, say
        self._began, self._signals = time.monotonic(), 0
        self.stopped: str | None = None

    def __enter__(self) -> "Waiting":
        # What nohup or a shell has set to be ignored stays so.
        numbers = [n for n in (signal.SIGINT, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN]
        self._previous = {number: signal.signal(number, self._note) for number in (*numbers, signal.SIGTERM)}
        return self

    def __exit__(self, *_: Any) -> None:
        try:
            if self._arrays.live:
                self._cancel()
        finally:
            for number, handler in self._previous.items():
                signal.signal(number, handler)

    def wait(self) -> None:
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
        until = time.monotonic() + min(max(1.0, (time.monotonic() - self._began) / 20), _LONGEST_PAUSE)
        while self._arrays.live and not self.stopped and time.monotonic() < until:
            time.sleep(0.1)
            if self._deadline and time.monotonic() - self._began > self._deadline:
                self.stopped = f"the run reached its deadline of {self._deadline:g} s"

    def _cancel(self) -> None:
        """Then waits for the shards to write their reports, unless a further signal comes."""
        jobs, signals, until = " ".join(self._arrays.live), self._signals, time.monotonic() + _LEAVING_SECONDS
        try:
            self._arrays.cancel()
        except SetupError as error:
            self._say(f"could not cancel: {error}\nRun `scancel {jobs}` when Slurm answers again.")
            return
        try:
            while self._arrays.live and self._signals == signals and time.monotonic() < until:
                time.sleep(0.5)
                self._arrays.refresh()
        except SetupError as error:
            self._say(f"squeue failed: {error}")
        self._say(f"cancelled job {jobs}")

    def _note(self, number: int, _: object) -> None:
        self._signals += 1
        self.stopped = self.stopped or f"the run was interrupted by {signal.Signals(number).name}"


def _news(task: ArrayTask) -> str:
    # A job fails whenever its exit code is not 0, and only its report knows what that means.
    state = "ended" if task.state == "FAILED" else ENDINGS.get(task.state, f"is {task.state.lower()}")
    return f"shard {task.shard} (job {task.job}) {state}" + f" ({task.reason})" * bool(
        task.reason and task.state == "PENDING"
    )
