"""The state of one case while its checks run."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from enginegate.contract import ModelFacts, Prompt, RankReport, ReferenceDevice, Scorer, Tokens
from enginegate.errors import CheckFailed, GateError, GpuFull, NotRun, SetupError
from enginegate.gates.traces import Trace
from enginegate.gates.verdict import Finding, Verdict
from enginegate.harness.artifacts import Artifacts
from enginegate.harness.in_flight import InFlight
from enginegate.harness.session import Session
from enginegate.harness.stopwatch import Phase
from enginegate.harness.workers import Workers
from enginegate.launch.worker import WorkerDied, WorkerLost
from enginegate.plan.case import Case


class CaseContext:
    def __init__(self, session: Session, case: Case) -> None:
        self.session, self.case = session, case
        self.placement = session.place(case)
        self.artifacts = Artifacts(session, case, self.placement)
        self.workers = Workers(session, case, self.placement)
        self.engine_seconds, self.generated_tokens = 0.0, 0
        """Spent in, and made by, the engine's `generate` during the current check."""
        self.longest_prompt = 0
        """Of those that the current check's probes sent as tokens."""
        self.beam_width = 1
        """What was last asked of an engine that cannot mix widths."""
        self.verdicts: list[Verdict] = []
        self.divergence: dict[str, Any] | None = None
        """For the report's plot of the current check."""
        self.ranks: list[RankReport] = []
        """The engine's latest report on itself."""
        self.passed: dict[object, list[Trace]] = {}
        """The traces on which each variant of the engine has passed so far."""
        self.exercised: set[str] = set()
        """The gates that have judged this case, and the probes that it has run."""
        self.broken: GateError | None = None
        """Why the engine is gone. Its case fails; it is never started again in the hope of a better answer."""
        self.lost_engine = False
        """`broken` came about while the engine was at work, so it is that one check's outcome and no other's."""
        self.in_flight: InFlight | None = None
        """What the engine was serving when the current check lost it."""

    def begin_check(self) -> None:
        if self.broken and self.lost_engine:
            cause = str(self.broken).partition("\n")[0]
            kind = NotRun if isinstance(self.broken, CheckFailed) else SetupError
            self.broken = kind(f"not run: in an earlier check, {cause}")
        self.lost_engine, self.in_flight = False, None
        self.verdicts.clear()
        self.divergence = None
        self.engine_seconds, self.generated_tokens, self.longest_prompt = 0.0, 0, 0

    def conclude(self, findings: Iterable[Finding]) -> Verdict:
        self.verdicts.append(Verdict(findings))
        self.exercised.update(finding.gate for finding in self.verdicts[-1].findings)
        return self.verdicts[-1]

    def unexercised(self) -> list[str]:
        """What the case asks for that no test has put to a gate, although some test judged its output."""
        case = self.case
        asked = {
            "adapters": (case.has_adapters, {"adapter"}),
            "beams": (case.settings.beams > 1, {"beams"}),
            "tasks": (case.tasks, {"ROUGE-1", "exact match"}),
            "prompts": (case.prompts, {"user prompts"}),
        }
        judged = {"fidelity", "choices"} & self.exercised and not self.broken
        return [name for name, (wanted, shown) in asked.items() if judged and wanted and not shown & self.exercised]

    def ask_reference(self, function: str, *arguments: Any, stage: Phase = "reference") -> Any:
        """A reference that dies is asked again. The engine is not, so no wrong answer gets a second chance."""
        patience, tries = self.session.patience, 0
        while True:
            worker, tries = self.workers.reference(), tries + 1
            try:
                return self.session.call(
                    self.case, stage, worker, f"enginegate.modeling.reference.worker:{function}", *arguments
                )[0]
            except WorkerLost as error:
                if not isinstance(error, WorkerDied) or tries > patience.retries:
                    raise SetupError(f"the reference failed, so nothing is known about the engine: {error}") from None
                self.session.pool.incidents.retried.append(f"the reference failed: {error}")

    def blame(self, what: str, error: WorkerLost) -> GateError:
        """Memory that others held is no fault of the engine's."""
        occupied = max((self.session.occupied_gb.get(gpu.uuid, 0) for gpu in self.placement.gpus), default=0)
        if occupied and "out of memory" in str(error):
            return SetupError(f"{occupied:.0f} GB of the GPU was held by others before this run, and {what}: {error}")
        return CheckFailed(f"{what}: {error}")

    def compute(self, function: str, scorer: Scorer, *arguments: Any) -> Any:
        """Ask for something that runs a model. If the GPU is too full for that, the engine gives it up first."""
        cap = self.session.reference_memory_gb
        venue = ReferenceDevice(self.placement.device, int(cap * 1e9) if cap else None)
        stage: Phase = "control" if scorer.control or scorer.round_to_nearest or scorer.near_tie else "reference"
        try:
            return self.ask_reference(function, venue, scorer, *arguments, stage=stage)
        except GpuFull:
            self.session.crowded = True
            self.session.pool.end("engine")
            self.session.pool.end("build")
            return self.ask_reference(function, venue, scorer, *arguments, stage=stage)

    def encode(self, prompts: Sequence[Prompt]) -> list[Tokens]:
        encoded: list[Tokens] = self.ask_reference("encode", self.artifacts.reference, prompts)
        return encoded

    @property
    def original(self) -> Scorer:
        """The reference model, unquantized."""
        return Scorer(folder=self.artifacts.reference, dtype=(self.case.reference or self.case.model).reference_dtype)

    @functools.cached_property
    def facts(self) -> ModelFacts:
        facts: ModelFacts = self.ask_reference("facts", self.artifacts.reference)
        if self.case.reference is None and self.case.engine is None:
            return facts
        # A boundary that only the model under test has is where it would differ from the reference.
        # A compiled engine's folder is no model that the reference could read.
        readable = self.case.engine and any(Path(self.case.engine).glob("model*.safetensors"))
        own: ModelFacts = self.ask_reference(
            "facts", Path(self.case.engine or "") if readable else self.artifacts.source
        )
        edges = {own.window, own.rope_limit, own.max_positions} - {facts.window, facts.rope_limit, facts.max_positions}
        return replace(facts, other_edges=tuple(sorted(filter(None, edges))))
