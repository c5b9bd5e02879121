"""The shards of a submitted run: what each asks Slurm for, its folder, and what to say of one that did not end."""

import contextlib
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


@dataclass(frozen=True)
class Size:
    nodes: int = 1
    gpus_per_node: int = 0

    def options(self) -> list[str]:
        # Unlike --gpus-per-node, --gres works under every select plug-in.
        return [f"--nodes={self.nodes}", *[f"--gres=gpu:{self.gpus_per_node}"] * bool(self.gpus_per_node)]

    def machine(self, node: Machine) -> Machine:
        """All the GPUs of a job of this size."""
        count = self.nodes * self.gpus_per_node
        return replace(node, gpus=tuple(replace(node.gpus[0], uuid=f"GPU-{n}") for n in range(count)))

    def __str__(self) -> str:
        gpus = f"{self.gpus_per_node or 'no'} GPU{'s' * (self.gpus_per_node > 1)}"
        return f"{self.nodes} node{'s' * (self.nodes > 1)} with {gpus}"


def size_for(cases: Iterable[Case], node: Machine, most: Size, place: Callable[[Case, Machine], Placement]) -> Size:
    """The least that runs every case as `most` would. Cases take turns, so the largest decides."""
    largest, gpus, ranks = most.machine(node), 0, 1
    for case in cases:
        if (placement := place(case, largest)).gpus:
            gpus = max(gpus, len(set(placement.gpus)), case.needs.gpu_count)
        elif not placement.skip:
            ranks = max(ranks, case.settings.ranks)
    if not gpus:
        return Size(1 if most.gpus_per_node else min(ranks, most.nodes))
    nodes = -(-gpus // most.gpus_per_node)
    return Size(nodes, -(-gpus // nodes))


_MORE_TIME = " Raise --time or --shards."
_ADVICE = {"TIMEOUT": _MORE_TIME, "OUT_OF_MEMORY": " Ask for more, as with --sbatch mem=200G."}
_BY_ITSELF = ("COMPLETED", "FAILED", GONE)


class Shards:
    def __init__(self, folder: Path, count: int, resume: bool) -> None:
        """Removes what an earlier run left, which could stand in for a job that never starts."""
        self.folder, self.count = folder, count
        try:
            folder.mkdir(exist_ok=True)
            for earlier in (path for path in folder.iterdir() if path.name.isdigit()):
                with contextlib.closing(Journal(earlier)):  # refuses if a job of that run still writes here
                    if not resume or int(earlier.name) > count:
                        prepare_folder(earlier)
                        (earlier / JOURNAL).unlink()
            for log in folder.glob("*.slurm.log"):
                log.unlink()
        except OSError as error:
            raise InputError(f"cannot write to {folder} ({error.strerror}). Give --out a writable folder.") from None
        self._written = {shard: self._last_written(shard) for shard in range(1, count + 1)}

    def reports(self) -> list[Path]:
        return [path for shard in self._written if (path := self.folder / str(shard) / "junit.xml").exists()]

    def endings(self, tasks: Sequence[ArrayTask], stopped: str | None) -> Iterator[Result]:
        """`stopped` says why we cancelled what was left, if we did."""
        for task in tasks:
            if told := self._ending(task):
                ours = f" enginegate cancelled it: {stopped}." if stopped and task.cancelled_by_us else ""
                headline, _, details = told.partition("\n")
                message = f"Slurm job {task.job} {headline}{ours}\n{details}".strip()
                yield problem("enginegate", f"(shard {task.shard}/{self.count})", message)

    def _ending(self, task: ArrayTask) -> str | None:
        log, ledger = log_of(self.folder, task.shard), self._ledger(task.shard)
        how = ENDINGS.get(task.state, f"was still {task.state.lower()}")
        if not ledger and not log.exists():
            if task.state in ("COMPLETED", "FAILED"):
                return f"{how} and wrote no log. Can its node write to {self.folder.absolute()}?"
            return f"never started: it {how}" + (f" while it waited ({task.reason})." if task.reason else ".")
        if not ledger:
            return f"{how} before its first check.{_ADVICE.get(task.state, '')}\n{excerpt(log)}"
        if ledger.ended and task.state in _BY_ITSELF:
            report = self.folder / str(task.shard) / "junit.xml"
            said = report.read_text(errors="replace") if report.exists() else ""
            return f"ran out of time.{_MORE_TIME}" if "the run reached its deadline" in said else None
        finished = f"{len(ledger.finished)} of {len(ledger.planned)} checks"
        return f"{how} after {finished}.{_ADVICE.get(task.state, '')}\n{excerpt(log)}"

    def _ledger(self, shard: int) -> JournalState | None:
        """This job's. With --resume, a journal may be an earlier one's."""
        with contextlib.suppress(InputError, OSError):
            if self._last_written(shard) != self._written[shard]:
                ledger = read_journal(self.folder / str(shard) / JOURNAL)
                return ledger if ledger.runs else None
        return None

    def _last_written(self, shard: int) -> int | None:
        journal = self.folder / str(shard) / JOURNAL
        return journal.stat().st_mtime_ns if journal.exists() else None
