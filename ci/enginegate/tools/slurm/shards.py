"""The shards of a submitted run: what each asks Slurm for, its folder, and what to say of one that did not end."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from enginegate.errors import InputError
from enginegate.launch.process.postmortem import excerpt
from enginegate.plan.case import Case
from enginegate.plan.machine import Machine
from enginegate.plan.placement import Placement
from enginegate.report.files import prepare_folder
from enginegate.report.journal import Journal, JournalState, read_journal
from enginegate.report.results import Result, problem
from enginegate.report.stale import JOURNAL
from enginegate.tools.slurm.arrays import ENDINGS, GONE, ArrayTask, log_of

_MORE_TIME = " Raise --time or --shards."
_ADVICE = {"TIMEOUT": _MORE_TIME, "OUT_OF_MEMORY": " Ask for more, as with --sbatch mem=200G."}
_ENDED_BY_ITSELF = ("COMPLETED", "FAILED", GONE)


@dataclass(frozen=True)
class Size:
    """The nodes and GPUs that a job asks Slurm for."""

    nodes: int = 1
    gpus_per_node: int = 0

    def options(self) -> list[str]:
        """As sbatch takes it."""
        options = [f"--nodes={self.nodes}"]
        if self.gpus_per_node:
            # Unlike --gpus-per-node, --gres works under every select plug-in.
            options.append(f"--gres=gpu:{self.gpus_per_node}")
        return options

    def machine(self, node: Machine) -> Machine:
        """One machine with all the GPUs of a job of this size, each like the first of `node`."""
        count = self.nodes * self.gpus_per_node
        gpus = tuple(replace(node.gpus[0], uuid=f"GPU-{number}") for number in range(count))
        return replace(node, gpus=gpus)

    def __str__(self) -> str:
        nodes = "nodes" if self.nodes > 1 else "node"
        gpus = "GPUs" if self.gpus_per_node > 1 else "GPU"
        return f"{self.nodes} {nodes} with {self.gpus_per_node or 'no'} {gpus}"


def size_for(cases: Iterable[Case], node: Machine, most: Size, place: Callable[[Case, Machine], Placement]) -> Size:
    """The least that runs every case as `most` would. Cases take turns, so the largest decides."""
    largest = most.machine(node)
    gpus = 0
    cpu_ranks = 1
    for case in cases:
        placement = place(case, largest)
        if placement.gpus:
            gpus = max(gpus, len(set(placement.gpus)), case.needs.gpu_count)
        elif not placement.skip:
            cpu_ranks = max(cpu_ranks, case.settings.ranks)
    if gpus:
        nodes = math.ceil(gpus / most.gpus_per_node)
        return Size(nodes, math.ceil(gpus / nodes))
    if most.gpus_per_node:
        return Size(nodes=1)
    return Size(nodes=min(cpu_ranks, most.nodes))


class Shards:
    """The folder in which each shard's job leaves its report, and what that says about how the job ended."""

    def __init__(self, folder: Path, count: int, resume: bool) -> None:
        """Removes what an earlier run left, which could stand in for a job that never starts."""
        self.folder = folder
        self.count = count
        try:
            folder.mkdir(exist_ok=True)
            self._remove_earlier_run(resume)
        except OSError as error:
            raise InputError(f"cannot write to {folder} ({error.strerror}). Give --out a writable folder.") from None
        self._written_before = {shard: self._last_written(shard) for shard in range(1, count + 1)}

    def reports(self) -> list[Path]:
        """The JUnit files that the shards have written."""
        expected = [self._report(shard) for shard in range(1, self.count + 1)]
        return [report for report in expected if report.exists()]

    def endings(self, tasks: Sequence[ArrayTask], stopped: str | None) -> Iterator[Result]:
        """An error for each job that did not run to its end. `stopped` says why we cancelled the rest, if we did."""
        for task in tasks:
            if ending := self._ending(task):
                headline, _, details = ending.partition("\n")
                if stopped and task.cancelled_by_us:
                    headline += f" enginegate cancelled it: {stopped}."
                message = f"Slurm job {task.job} {headline}\n{details}".strip()
                yield problem("enginegate", f"(shard {task.shard}/{self.count})", message)

    def _remove_earlier_run(self, resume: bool) -> None:
        for earlier in self.folder.iterdir():
            if not earlier.name.isdigit():
                continue
            with contextlib.closing(Journal(earlier)):  # refuses if a job of that run still writes here
                if not resume or int(earlier.name) > self.count:
                    prepare_folder(earlier)
                    (earlier / JOURNAL).unlink()
        for log in self.folder.glob("*.slurm.log"):
            log.unlink()

    def _ending(self, task: ArrayTask) -> str | None:
        """What went wrong with a job, as words to follow its id. None if its own report tells all."""
        log = log_of(self.folder, task.shard)
        journal = self._journal_state(task.shard)
        how = ENDINGS.get(task.state, f"was still {task.state.lower()}")
        advice = _ADVICE.get(task.state, "")
        if not journal and not log.exists():
            if task.state in ("COMPLETED", "FAILED"):
                return f"{how} and wrote no log. Can its node write to {self.folder.absolute()}?"
            if task.reason:
                return f"never started: it {how} while it waited ({task.reason})."
            return f"never started: it {how}."
        if not journal:
            return f"{how} before its first check.{advice}\n{excerpt(log)}"
        if journal.ended and task.state in _ENDED_BY_ITSELF:
            return f"ran out of time.{_MORE_TIME}" if self._reached_deadline(task.shard) else None
        finished = f"{len(journal.finished)} of {len(journal.planned)} checks"
        return f"{how} after {finished}.{advice}\n{excerpt(log)}"

    def _reached_deadline(self, shard: int) -> bool:
        report = self._report(shard)
        return report.exists() and "the run reached its deadline" in report.read_text(errors="replace")

    def _report(self, shard: int) -> Path:
        return self.folder / str(shard) / "junit.xml"

    def _journal_state(self, shard: int) -> JournalState | None:
        """What the shard's journal says, if this job has written to it. With --resume, it may be an earlier job's."""
        with contextlib.suppress(InputError, OSError):
            if self._last_written(shard) != self._written_before[shard]:
                state = read_journal(self.folder / str(shard) / JOURNAL)
                return state if state.runs else None
        return None

    def _last_written(self, shard: int) -> int | None:
        journal = self.folder / str(shard) / JOURNAL
        return journal.stat().st_mtime_ns if journal.exists() else None
