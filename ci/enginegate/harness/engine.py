"""The `engine` fixture: a handle on an engine that lives in a worker."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from enginegate.contract import Completion, RankReport, Request
from enginegate.errors import CheckFailed, GateError
from enginegate.gates import evidence, fidelity
from enginegate.gates.run import BUDGETS, Bench, Probe, Run
from enginegate.gates.verdict import Finding, Verdict
from enginegate.harness.context import CaseContext
from enginegate.launch.worker import Worker, WorkerLost
from enginegate.models.folder import layer_weight_count
from enginegate.plan.settings import Settings


class EngineHandle:
    """Builds and loads on first use. The worker holds one engine, so using another handle unloads this one."""

    def __init__(
        self,
        context: CaseContext,
        settings: Settings | None = None,
        weights_only: bool = False,
        folder: Path | None = None,
    ) -> None:
        self.context, self._folder = context, folder
        self.settings = settings or context.case.settings
        self._weights_only = weights_only

    def __enter__(self) -> "EngineHandle":
        self.worker()
        return self

    def __exit__(self, *_: object) -> None:
        """End every rank. Using the handle again starts new ones."""
        self.context.session.pool.end("engine")

    def run(self, *probes: Probe) -> Run:
        """Send the probes' requests and collect the results, for `reference.judge`."""
        context = self.context
        self.worker()
        run = Run(self.settings, self._weights_only)
        routed = (
            fidelity.sequence_spread(context.case.shape, self.settings, self._weights_only) > fidelity.SEQUENCE_SPREAD
        )
        for probe in probes:
            budget, seed = BUDGETS[context.case.tier], context.case.seed
            bench = Bench(probe.name, run, context.facts, budget, seed, self.generate, context.encode)
            for _ in range(fidelity.ROUTED_ROUNDS if routed and probe.varies else 1):
                probe.script(bench)
        context.exercised.update(probe.name for probe in probes)
        run.ranks = self.ranks()
        return run

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        completions: list[Completion] = self.call("invoke", "generate", list(requests))[0]
        return completions

    def ranks(self) -> list[RankReport]:
        """What each rank holds and has done."""
        self.context.ranks = self.call("invoke", "report")
        return self.context.ranks

    def evidence(self) -> Verdict:
        """Were the weights really split or quantized, and did the low-precision kernels run?"""
        self.generate([Request(self.context.facts.passages[0][:8], 2)])
        return self.context.conclude(
            rank_evidence(self.context, Run(self.settings, self._weights_only, ranks=self.ranks()))
        )

    def weights_only(self) -> "EngineHandle":
        """The same checkpoint with activations and cache left unquantized, where a far smaller defect shows."""
        return EngineHandle(self.context, self.settings, weights_only=True)

    def variant(self, **settings: Any) -> "EngineHandle":
        """An engine of the same model on the same ranks, with some settings changed."""
        return EngineHandle(self.context, self.settings.replace(**settings))

    @functools.cached_property
    def folder(self) -> Path:
        """Where the built engine lies."""
        return self._folder or self.context.artifacts.engine(self.settings)

    def call(self, function: str, *arguments: Any) -> list[Any]:
        """Call a function of `backends.host` on every rank."""
        return self._call(self.worker(), function, *arguments)

    def worker(self) -> Worker:
        """The worker, with this engine loaded."""
        context, session = self.context, self.context.session
        if context.broken:
            raise type(context.broken)(*context.broken.args)
        try:
            return self._load()
        except GateError as error:
            context.broken = error
            if session.crowded or not context.placement.gpus or "out of memory" not in str(error):
                raise
        context.broken, session.crowded = None, True
        session.pool.end("reference")
        return self.worker()

    def _load(self) -> Worker:
        context, session = self.context, self.context.session
        session.versions(("mpi4py", *session.backend.packages(self.settings)))
        context.artifacts.source, context.artifacts.reference  # noqa: B018 - a wrong name fails before any launch
        # Neither start is waited for, so both overlap the build.
        worker = session.engine_worker(context.placement, self.settings.ranks)
        session.reference_worker(context.placement)
        identity = (worker, context, self.folder, self.settings, self._weights_only)
        if session.loaded != identity:
            if session.crowded:
                session.pool.end("reference")
            request = (self.folder, self.settings, context.placement.device, self._weights_only)
            self._call(worker, "load", session.backend.entry, session.backend.arguments, *request)
            session.loaded = identity
        return worker

    def _call(self, worker: Worker, function: str, *arguments: Any) -> list[Any]:
        try:
            return worker.call(f"enginegate.backends.host:{function}", *arguments, timeout=self.context.case.timeout)
        except WorkerLost as error:
            self.context.broken = CheckFailed(f"the engine failed: {error}")
            raise self.context.broken from None


def rank_evidence(context: CaseContext, run: Run) -> list[Finding]:
    if run.settings.ranks == 1 and not run.settings.quantized:
        return []
    count = layer_weight_count(context.artifacts.engine(run.settings))
    return list(evidence.judge_ranks(run.ranks, run.settings, context.case.shape, count, run.weights_only))
