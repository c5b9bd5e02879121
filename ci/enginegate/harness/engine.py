"""The `engine` fixture: a handle on an engine that lives in a worker."""

import functools
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from enginegate.artifacts.model_files import layer_weight_count
from enginegate.contract import Ability, Completion, Count, Job, Profile, RankReport, Request
from enginegate.errors import CheckFailed, EngineDied, GateError, ServerBusy, Unsupported
from enginegate.gates import evidence, fidelity
from enginegate.gates.probing import BUDGETS, Probe, ProbeContext, Run
from enginegate.gates.verdict import Finding, Verdict
from enginegate.harness.context import CaseContext
from enginegate.harness.in_flight import InFlight
from enginegate.launch.worker import TooSlow, Worker, WorkerLost
from enginegate.plan.placement import engine_gb
from enginegate.plan.settings import Settings


class EngineHandle:
    """Builds and loads on first use. The worker holds one engine, so using another handle unloads this one."""

    def __init__(
        self,
        context: CaseContext,
        settings: Settings | None = None,
        weights_only: bool = False,
        folder: Path | None = None,
        extras: frozenset[Ability] = frozenset(),
    ) -> None:
        self.context, self._folder = context, folder
        self.settings = settings or context.case.settings
        self._weights_only, self._extras = weights_only, extras

    def __enter__(self) -> "EngineHandle":
        self.worker()
        return self

    def __exit__(self, *_: object) -> None:
        """End every rank. Using the handle again starts new ones."""
        session = self.context.session
        if session.used and session.used.alive and session.loaded:
            self._call(session.used, "unload")
        session.pool.end("engine")

    def run(self, *probes: Probe) -> Run:
        """Send the probes' requests and collect the results, for `reference.judge`."""
        context = self.context
        run = Run(self.settings, self._weights_only, profile=self.profile())
        if limit := context.case.max_prompt:
            run.profile = replace(run.profile, max_prompt=min(limit, run.profile.max_prompt or limit))
        routed = (
            fidelity.sequence_spread(context.case.shape, self.settings, self._weights_only) > fidelity.SEQUENCE_SPREAD
        )
        for probe in probes:
            budget, seed = BUDGETS[context.case.tier], context.case.seed
            bench = ProbeContext(probe.name, run, context.facts, budget, seed, self.generate, context.encode)
            before = self._counts(run.profile)
            for _ in range(fidelity.ROUTED_ROUNDS if routed and probe.varies else 1):
                probe.script(bench)
            after = self._counts(run.profile)
            run.counts[probe.name] = {count: after[count] - before[count] for count in run.profile.counted}
        if run.unreached and not run.samples:
            raise Unsupported(f"the engine cannot serve this probe. Not reached: {'; '.join(run.unreached)}")
        lengths = [len(sample.request.prompt) for sample in run.samples if isinstance(sample.request.prompt, tuple)]
        context.longest_prompt = max([context.longest_prompt, *lengths])
        context.exercised.update(probe.name for probe in probes)
        run.ranks = self.ranks()
        return run

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        self.context.beam_width = max((request.beams for request in requests), default=1)
        worker, started = self.worker(), time.monotonic()
        completions: list[Completion] = self._call(worker, "invoke", "generate", list(requests), serving=requests)[0]
        self.context.engine_seconds += time.monotonic() - started
        self.context.session.pool.incidents.retried += self._call(worker, "invoke", "take_retries")[0]
        self.context.generated_tokens += sum(len(output.tokens) for done in completions for output in done.outputs)
        return completions

    def profile(self) -> Profile:
        """The loaded engine's limits, and all that it or its backend lacks."""
        profile: Profile = self.call("invoke", "profile")[0]
        lacks = {**self.context.session.backend.lacks(self._job), **profile.lacks}
        if profile.evidence is not None:
            lacks["live tensors"] = "this engine computes out of the worker's reach"
        return replace(profile, lacks=lacks)

    def able_to(self, *abilities: Ability) -> "EngineHandle":
        """This engine, with the abilities switched on if they are optional. Skips the check if it lacks one."""
        backend = self.context.session.backend
        extras = self._extras | (backend.optional() & set(abilities))
        able = EngineHandle(self.context, self.settings, self._weights_only, self._folder, extras)
        _require(abilities, backend.lacks(able._job))  # what the backend can tell beforehand saves a load
        _require(abilities, able.profile().lacks)
        return able

    def ranks(self) -> list[RankReport]:
        """What each rank holds and has done."""
        self.context.ranks = self.call("invoke", "report")
        return self.context.ranks

    def evidence(self) -> Verdict:
        """Were the weights really split or quantized, and did the low-precision kernels run?"""
        self.generate([Request(self.context.facts.passages[0][:8], 2)])
        run = Run(self.settings, self._weights_only, ranks=self.ranks(), profile=self.profile())
        return self.context.conclude(rank_evidence(self.context, run))

    def weights_only(self) -> "EngineHandle":
        """The same checkpoint with activations and cache left unquantized, where a far smaller defect shows."""
        return EngineHandle(self.context, self.settings, weights_only=True).able_to("weights-only twin")

    def variant(self, **settings: Any) -> "EngineHandle":
        """An engine of the same model on the same ranks, with some settings changed."""
        changed, case = self.settings.replace(**settings), self.context.case
        if reason := self.context.session.backend.unsupported(case.shape, changed):
            raise Unsupported(reason)
        return EngineHandle(self.context, changed, extras=self._extras)

    @functools.cached_property
    def folder(self) -> Path:
        """Where the built engine lies."""
        return self._folder or self.context.artifacts.engine(self.settings, self._extras)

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
        context.broken, context.lost_engine, session.crowded = None, False, True
        session.pool.end("reference")
        return self.worker()

    def _load(self) -> Worker:
        context, session, backend = self.context, self.context.session, self.context.session.backend
        session.versions(("mpi4py", *backend.packages(self.settings)))
        context.artifacts.source, context.artifacts.reference  # noqa: B018 - a wrong name fails before any launch
        # No start is waited for, so they overlap the build.
        context.workers.reference()
        job = self._job
        if not backend.mixes_beam_widths(self.settings):
            job = replace(job, settings=self.settings.replace(beams=context.beam_width))
        worker = context.workers.engine(job)
        engine = (context, self.folder, job)
        if session.loaded != (worker, *engine):
            if session.used is worker and not backend.reloads():
                session.pool.end("engine")
            if session.crowded:
                session.pool.end("reference")
            session.make_room(context.case, context.placement.gpus, engine_gb(context.case.shape, self.settings))
            session.used = worker = context.workers.engine(job)
            self._call(worker, "load", backend.entry, backend.arguments, self.folder, job)
            session.loaded = (worker, *engine)
            # Even a test that only generates must say where it ran, and what was emulated.
            context.ranks = context.ranks or self._call(worker, "invoke", "report")
        return worker

    @functools.cached_property
    def _job(self) -> Job:
        return self.context.artifacts.job(self.settings, self._extras, self._weights_only)

    def _counts(self, profile: Profile) -> Mapping[Count, int]:
        counts: Mapping[Count, int] = self.call("invoke", "counts")[0] if profile.counted else {}
        return counts

    def _call(self, worker: Worker, function: str, *arguments: Any, serving: Sequence[Request] = ()) -> list[Any]:
        context, name = self.context, f"enginegate.backends.worker:{function}"
        try:
            return context.session.call(
                context.case, "load" if function in ("load", "unload") else "generate", worker, name, *arguments
            )
        except WorkerLost as error:
            raise self._lost(context.blame("the engine failed", error), serving) from None
        except EngineDied as error:
            raise self._lost(CheckFailed(str(error)), error.requests or serving) from None
        except TooSlow as error:
            context.broken = error
            raise
        except ServerBusy as error:
            raise self._lost(error, ()) from None

    def _lost(self, error: GateError, serving: Sequence[Request]) -> GateError:
        """Note that the engine is gone, and keep what it was serving for `repro`."""
        context = self.context
        if serving and isinstance(error, CheckFailed):
            context.in_flight = InFlight.of(
                serving, context.case.settings, self.settings, self._weights_only, self._extras
            )
            error = CheckFailed(f"{error}\n{context.in_flight.advice(context.case.id)}")
        context.broken, context.lost_engine = error, True
        return error


def _require(abilities: Sequence[Ability], lacks: Mapping[Ability, str]) -> None:
    for ability in lacks.keys() & set(abilities):
        raise Unsupported(f"no {ability}: {lacks[ability]}")


def rank_evidence(context: CaseContext, run: Run) -> list[Finding]:
    overridden = run.profile.overridden
    findings = [Finding("overridden", "passed", "; ".join(overridden), {"settings": len(overridden)})] * bool(
        overridden
    )
    if run.profile.doubt:
        findings.append(Finding("settings", "inconclusive", run.profile.doubt))
    if run.profile.evidence is not None:
        return findings + [Finding.of(proof.gate, proof.problems, proof.summary) for proof in run.profile.evidence]
    if run.settings.ranks > 1 or run.settings.quantized:
        count = layer_weight_count(context.artifacts.engine(run.settings))
        findings += evidence.judge_ranks(run.ranks, run.settings, context.case.shape, count, run.weights_only)
    return findings
