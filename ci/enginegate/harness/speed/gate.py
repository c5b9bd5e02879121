"""The `speed` fixture's object."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from enginegate.errors import InputError, Unsupported
from enginegate.gates.verdict import Verdict
from enginegate.harness.context import CaseContext
from enginegate.harness.speed import rounds
from enginegate.harness.speed.baselines import Baselines
from enginegate.harness.speed.hardware import Peak, key_of, others_on_gpus, this_host
from enginegate.harness.speed.measuring import MeasurementLoop, findings
from enginegate.harness.speed.records import Key, Measurement
from enginegate.harness.speed.rounds import EnginePair, TimedEngine, require_room
from enginegate.harness.speed.workload import BASELINE, ENGINE, WORKLOADS, Round, Workload
from enginegate.plan.case import Case
from enginegate.plan.records import parse
from enginegate.plan.server import Server
from enginegate.plan.settings import Settings

TOLERANCE = 0.05
BIAS = {"cuda": 0.01, "cpu": 0.02}
"""How much two copies of an engine in one process may differ for life. On a CPU, so does where their tensors lie."""
TOLERANCE_APART, BIAS_APART = 0.10, 0.03
"""For interleaved engines that live in different processes."""
SECONDS = {"smoke": 120.0, "pr": 120.0, "nightly": 600.0}
"""Rounds stop at the first clear verdict. On a shared CPU, "same" can take the smoke workload 200 of them."""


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
        sides = {ENGINE: self.side()}
        sitting = self._stored(key_of(self._context, workload), tolerance)
        with EnginePair(self._context, workload, sides, self._warm) as track:
            sitting.take_rounds(track.two_rounds, seconds)
            track.peak.sample()
        return self._conclude(sitting, track.peak, track.missing)

    def trtllm_bench(
        self, *, workload: Workload | None = None, tolerance: float = TOLERANCE, seconds: float = 900
    ) -> Verdict:
        """As `against_stored`, but TensorRT-LLM's own benchmark does the timing. Other backends skip."""
        context, (workload, seconds) = self._context, self._checked(workload, tolerance, seconds)
        rounds.require_applicable(context)
        side = self.side()
        sitting = self._stored(key_of(context, workload).model_copy(update={"tool": "trtllm-bench"}), tolerance)
        try:
            with Peak(context.placement.gpus, every=0.5) as peak:
                sitting.take_rounds(lambda: rounds.one_round(context, side, workload), seconds, rounds.LOOKS)
        finally:
            context.session.pool.end(rounds.ROLE)
        return self._conclude(sitting, peak)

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
        workload, seconds = self._checked(workload, tolerance, seconds)
        changed = parse(Settings, {**dict(case.settings), **settings})
        if (changed.tp, changed.pp) != (case.settings.tp, case.settings.pp):
            raise InputError("a baseline runs on the case's own ranks, so it cannot have another tp or pp.")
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

    def side(self, settings: Settings | None = None, folder: Path | None = None) -> TimedEngine:
        context, backend = self._context, self._context.session.backend
        settings = settings or context.case.settings
        context.session.versions(("mpi4py", *backend.packages(settings)))
        return TimedEngine(backend, folder or context.artifacts.engine(settings), context.artifacts.job(settings))

    def interleave(
        self,
        own: TimedEngine,
        other: TimedEngine,
        label: str,
        workload: Workload | None = None,
        tolerance: float | None = None,
        seconds: float | None = None,
    ) -> Verdict:
        workload, seconds = self._checked(workload, tolerance, seconds)
        track = EnginePair(self._context, workload, {ENGINE: own, BASELINE: other}, self._warm)
        usual, bias = (TOLERANCE, BIAS[own.job.device]) if track.one_process else (TOLERANCE_APART, BIAS_APART)
        key, disturbed = key_of(self._context, workload), self._clear_gpus()
        sitting = MeasurementLoop(key=key, tolerance=tolerance or usual, disturbed=disturbed, against=label, bias=bias)
        with track:
            sitting.take_rounds(track.two_rounds, seconds)
        return self._conclude(sitting, track.peak, track.missing)

    def _checked(self, workload: object, tolerance: object, seconds: object) -> tuple[Workload, float]:
        case, tier = self._context.case, self._context.case.tier
        if tolerance is not None and not (isinstance(tolerance, int | float) and 0 < tolerance < 1):
            raise InputError(f"the tolerance is {tolerance!r}. Give a share between 0 and 1, such as 0.05 for 5%.")
        if seconds is not None and not (isinstance(seconds, int | float) and 0 <= seconds < math.inf):
            raise InputError(f"seconds is {seconds!r}. Give the time that the rounds may take, such as 60.")
        chosen = parse(Workload, WORKLOADS[tier] if workload is None else workload)
        require_room(chosen, case.settings, case.shape)
        return chosen, SECONDS[tier] if seconds is None else seconds

    def _clear_gpus(self) -> str:
        """Call this once all is built. Returns why the engine will not be alone, if it will not."""
        session = self._context.session
        for role in ("reference", "build", *[ENGINE] * (not self._warm)):
            session.pool.end(role)
        return others_on_gpus(self._context, look_now=not self._warm)

    def _stored(self, key: Key, tolerance: float) -> MeasurementLoop:
        history = Baselines.read(self._suites).history(key)
        return MeasurementLoop(key=key, tolerance=tolerance, history=history, disturbed=self._clear_gpus())

    def _conclude(self, sitting: MeasurementLoop, peak: Peak, missing: Sequence[str] = ()) -> Verdict:
        self.rounds = sitting.rounds
        self.measurements.append(sitting.measurement(peak.gb, missing, this_host().commit or ""))
        return self._context.conclude(findings(self.measurements[-1]))


class SpeedFixture:
    def __init__(self, context: Callable[[], CaseContext], folder_of: Callable[[Case], Path]) -> None:
        self._context, self._folder_of = context, folder_of

    @pytest.fixture
    def speed(self, case: Case, request: pytest.FixtureRequest) -> Iterator[Speed]:
        """Times the case's engine, and compares it with a stored baseline or with another configuration."""
        yield (speed := Speed(self._context(), self._folder_of(case).parent))
        if speed.measurements:
            request.node.user_properties.append(("speed", [one.model_dump(mode="json") for one in speed.measurements]))
