"""The `speed` fixture's object."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from enginegate.errors import InputError, Unsupported
from enginegate.gates.verdict import Verdict
from enginegate.harness.context import CaseContext
from enginegate.plan.records import parse
from enginegate.plan.server import Server
from enginegate.plan.settings import Settings
from enginegate.speed import judging
from enginegate.speed.baselines import Baselines, changes, in_force
from enginegate.speed.hardware import key_of, others_on_gpus
from enginegate.speed.records import Comparison, Figure, Key, Measurement, Run
from enginegate.speed.statistics import LOOKS, Change, overall
from enginegate.speed.track import BASELINE, ENGINE, Round, Side, Track
from enginegate.speed.workload import MEMORY, WORKLOADS, Workload

TOLERANCE = 0.05
BIAS = {"cuda": 0.01, "cpu": 0.02}
"""How much two copies of an engine in one process may differ for life. On a CPU, so does where their tensors lie."""
TOLERANCE_APART, BIAS_APART = 0.10, 0.03
"""For interleaved engines that live in different processes."""
SECONDS = {"smoke": 20.0, "pr": 120.0, "nightly": 600.0}
_FIRST_RUN_ERROR = 0.003
"""With nothing to compare with, rounds go on until each figure is this precise, since it may become a baseline."""


class Speed:
    def __init__(self, context: CaseContext, suites: Path, warm: bool = False) -> None:
        self._context, self._suites, self._warm = context, suites, warm
        self.measurements: list[Measurement] = []
        self.rounds: list[Round] = []
        """Those of the last measurement."""

    def against_stored(
        self, *, workload: Workload | None = None, tolerance: float = TOLERANCE, seconds: float | None = None
    ) -> Verdict:
        """Compare the case's engine with the runs accepted for this hardware."""
        workload, seconds = self._checked(workload, tolerance, seconds)
        key, sides = key_of(self._context, workload), {ENGINE: self.side()}
        history, disturbed = Baselines.read(self._suites).history(key), self._clear_gpus()
        with Track(self._context, workload, sides, self._warm) as track:
            self._take_stored(track.two_rounds, history, tolerance, 0 if disturbed else seconds, LOOKS)
            track.peak.sample()
        return self._judge_stored(key, history, tolerance, track.peak.gb, track.missing, disturbed)

    def against(
        self,
        *,
        engine: str | Path | None = None,
        server: Mapping[str, Any] | None = None,
        workload: Workload | None = None,
        tolerance: float | None = None,
        seconds: float | None = None,
        **settings: Any,
    ) -> Verdict:
        """Interleave the case's engine with one that has other settings, is already built, or is another server."""
        case, backend = self._context.case, self._context.session.backend
        changed = parse(Settings, {**dict(case.settings), **settings})
        if changed.ranks != case.settings.ranks:
            raise InputError("a baseline runs on the case's own GPUs, so it needs as many ranks as the case has.")
        if reason := case.shape.impossible(changed) or backend.unsupported(case.shape, changed):
            raise Unsupported(f"no such baseline: {reason}")
        if engine and not Path(engine).is_dir():
            raise InputError(f"engine={engine}: no such folder. Name one that holds a built engine.")
        own, other = self.side(), self.side(changed, Path(engine).resolve() if engine else None)
        if server:
            other = replace(other, job=replace(other.job, server=parse(Server, server)))
        if backend.name == "openai" and other.job.server and other.job.server.url and other.job.server == case.server:
            raise Unsupported("settings cannot change a running server. Give `server` to compare it with another")
        told = [f"{name}={value}" for name, value in settings.items()] + [str(engine)] * bool(engine)
        label = ", ".join(told + ["another server"] * bool(server)) or "a second copy"
        return self.interleave(own, other, label, workload, tolerance, seconds)

    def side(self, settings: Settings | None = None, folder: Path | None = None) -> Side:
        context, backend = self._context, self._context.session.backend
        settings = settings or context.case.settings
        context.session.versions(("mpi4py", *backend.packages(settings)))
        return Side(backend, folder or context.artifacts.engine(settings), context.artifacts.job(settings))

    def interleave(
        self,
        own: Side,
        other: Side,
        label: str,
        workload: Workload | None = None,
        tolerance: float | None = None,
        seconds: float | None = None,
    ) -> Verdict:
        workload, seconds = self._checked(workload, tolerance, seconds)
        disturbed = self._clear_gpus()
        with Track(self._context, workload, {ENGINE: own, BASELINE: other}, self._warm) as track:
            usual, bias = (TOLERANCE, BIAS[own.job.device]) if track.one_process else (TOLERANCE_APART, BIAS_APART)
            allowed = tolerance or usual
            self.rounds = judging.take_rounds(
                track.two_rounds,
                lambda rounds: judging.decided(judging.paired_changes(rounds, bias), allowed),
                0 if disturbed else seconds,
            )
        key = key_of(self._context, workload)
        figures, missing = self._figures(key, track.peak.gb, track.missing)
        missing += [f"{MEMORY} was not compared, because the two engines share the GPU"] * (MEMORY in figures)
        found = judging.paired_changes(self.rounds, bias)
        return self._conclude(key, figures, found, allowed, missing, disturbed, against=label)

    def _checked(self, workload: object, tolerance: object, seconds: object) -> tuple[Workload, float]:
        tier = self._context.case.tier
        if tolerance is not None and not (isinstance(tolerance, int | float) and 0 < tolerance < 1):
            raise InputError(f"the tolerance is {tolerance!r}. Give a share between 0 and 1, such as 0.05 for 5%.")
        if seconds is not None and not (isinstance(seconds, int | float) and 0 <= seconds < math.inf):
            raise InputError(f"seconds is {seconds!r}. Give the time that the rounds may take, such as 60.")
        chosen = parse(Workload, WORKLOADS[tier] if workload is None else workload)
        return chosen, SECONDS[tier] if seconds is None else seconds

    def _clear_gpus(self) -> str:
        """Call this once all is built. Returns why the engine will not be alone, if it will not."""
        session = self._context.session
        for role in ("reference", "build", *[ENGINE] * (not self._warm)):
            session.pool.end(role)
        return others_on_gpus(self._context, look_now=not self._warm)

    def _take_stored(
        self,
        more: Callable[[], list[Round]],
        history: Sequence[Run],
        tolerance: float,
        seconds: float,
        looks: Sequence[int],
    ) -> None:
        def enough(rounds: list[Round]) -> bool:
            figures = judging.figures_of(rounds)
            found = changes(figures, history)
            clear = overall(change.word(tolerance) for change in found.values()) != "cannot tell"
            precise = all(figure.error < _FIRST_RUN_ERROR for figure in figures.values())
            return clear or (precise and judging.decided(found, tolerance))

        self.rounds = judging.take_rounds(more, enough, seconds, looks)

    def _judge_stored(
        self, key: Key, history: Sequence[Run], tolerance: float, peak: float, missing: Sequence[str], disturbed: str
    ) -> Verdict:
        figures, missing = self._figures(key, peak, missing)
        found = changes(figures, history)
        missing += [f"the baseline has no {name}" for name in figures if history and name not in found]
        lost = dict.fromkeys(name for run in in_force(history) for name in run.figures if name not in figures)
        missing += [f"the baseline has {name}, which this run lacks" for name in lost]
        return self._conclude(key, figures, found, tolerance, missing, disturbed, history=history, whole=not lost)

    def _figures(self, key: Key, peak: float, missing: Sequence[str]) -> tuple[dict[str, Figure], list[str]]:
        figures = judging.figures_of(self.rounds)
        if peak and not key.server:
            return figures | {MEMORY: Figure(value=round(peak, 4))}, list(missing)
        why = "the server's GPU is out of sight" if key.server else "NVML gave none" if key.gpus else "no GPU was used"
        return figures, [*missing, f"{MEMORY} was not measured, because {why}"]

    def _conclude(
        self,
        key: Key,
        figures: dict[str, Figure],
        found: Mapping[str, Change],
        tolerance: float,
        missing: Sequence[str],
        disturbed: str,
        against: str = "",
        history: Sequence[Run] = (),
        whole: bool = True,
    ) -> Verdict:
        comparisons = {} if disturbed else {name: Comparison.of(change, tolerance) for name, change in found.items()}
        words = [comparison.verdict for comparison in comparisons.values()]
        measurement = Measurement(
            key=key,
            run=Run(measured=datetime.now(timezone.utc).isoformat(timespec="milliseconds"), figures=figures),
            rounds=len(self.rounds),
            verdict=overall(words if whole else [*words, "cannot tell"]),
            tolerance=tolerance,
            against=against,
            comparisons=comparisons,
            missing=tuple(missing),
            disturbed=disturbed,
            history=tuple(history[-60:]),
        )
        self.measurements.append(measurement)
        return self._context.conclude(judging.findings(measurement))
