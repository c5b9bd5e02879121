"""The `reference` fixture: judges runs against the reference model and its control."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from enginegate.contract import Answer, Query, Scorer
from enginegate.errors import Inconclusive
from enginegate.gates import accuracy, evidence, fidelity, outputs, quantization, sampling
from enginegate.gates.run import Run
from enginegate.gates.traces import Trace, distance
from enginegate.gates.verdict import Finding, Verdict
from enginegate.harness.accuracy import run_task
from enginegate.harness.context import CaseContext
from enginegate.harness.engine import EngineHandle, rank_evidence
from enginegate.harness.scoring import Scored, scored_outputs
from enginegate.plan.schema import Task


class ReferenceHandle:
    def __init__(self, context: CaseContext) -> None:
        self._context = context

    def judge(self, run: Run) -> Verdict:
        """Did the engine do what was asked, and compute what its checkpoint says?"""
        return self._context.conclude(self._findings(run))

    def judge_quality(self, run: Run) -> Verdict:
        """Did quantization cost no more than plain rounding would, and no more than the suite's budget?"""
        if (form := outputs.judge_form(run.samples)).outcome != "passed":
            return self._context.conclude([form])
        nearest = replace(self._control(run), round_to_nearest=True, control=False)
        scored = scored_outputs(run.samples)
        traces, _ = self._traces(scored, self._context.original, nearest)
        findings = [quantization.judge_quality(traces, self._context.case.quality_budget)]
        if run.settings.kv_cache:
            calibrated, _ = self._traces(scored, self._exact(run), self._control(run))
            default = self._score(replace(self._exact(run), default_kv_scales=True), [item.query for item in scored])
            rows = zip(calibrated, scored, default, strict=True)
            findings.append(quantization.judge_kv_scales([replace(t, control=item.distance(a)) for t, item, a in rows]))
        return self._context.conclude(findings)

    def judge_accuracy(self, engine: EngineHandle, *tasks: Task) -> Verdict:
        """Does the engine do these tasks (by default, the case's) as well as the reference, and reach their floors?"""
        findings = []
        for task in tasks or self._context.case.tasks:
            run = run_task(self._context, engine, task)
            findings.append(
                accuracy.judge_accuracy(task, *(accuracy.scores(task, texts, run.answers) for texts in run.texts))
            )
        return self._context.conclude(findings)

    def judge_scales(self) -> Verdict:
        """Do the exported matrices match their source, and the activation scales their values?"""
        context = self._context
        source = context.artifacts.reference if context.case.engine else context.artifacts.source
        sequences = [context.facts.start + passage[:64] for passage in context.facts.passages[::3]]
        simulation = self._exact(Run(context.case.settings))
        layers, ranges = context.compute("audit_export", simulation, source, sequences)
        return context.conclude([quantization.judge_scales(layers, ranges, from_source=not context.case.engine)])

    def _findings(self, run: Run) -> Iterator[Finding]:
        context, samples = self._context, run.samples
        if (form := outputs.judge_form(samples)).outcome != "passed":
            yield form
            return
        folder, needed = context.artifacts.reference, outputs.texts_needed(samples)
        expected = context.encode([sample.request.prompt for sample in samples])
        if (prompts := outputs.judge_prompts(samples, expected)).outcome != "passed":
            yield prompts
            return
        texts = dict(zip(needed, context.ask_reference("decode", folder, needed), strict=True))

        scored = scored_outputs(samples)
        if any(max(item.query.tokens) >= context.facts.vocab for item in scored):
            yield Finding("outputs", "failed", f"a generated token is outside the vocabulary of {context.facts.vocab}")
            return
        controls = [self._control(run)]
        if context.case.shape.experts:
            controls.append(replace(self._exact(run), near_tie=fidelity.NEAR_TIE[run.settings.dtype]))
        traces, answers = self._traces(scored, self._exact(run), *controls)
        noisy = run.settings.rounds_activations and not run.weights_only
        spread = fidelity.sequence_spread(context.case.shape, run.settings, run.weights_only)
        blind = fidelity.BLIND_WHEN_ROUNDING if noisy else fidelity.BLIND
        earlier = context.passed.setdefault((run.settings, run.weights_only), [])
        yield (finding := fidelity.judge_fidelity(traces, blind, spread, earlier))
        earlier += traces if finding.outcome == "passed" else []
        steps = zip(scored, answers, strict=True)
        yield sampling.judge_sampling(
            [sampling.Draws(s.sample, a.normaliser[-len(s.output.tokens) :]) for s, a in steps]
        )
        yield outputs.judge_stopping(samples, context.facts.end_tokens, texts)
        if with_beams := [sample for sample in samples if sample.request.beams > 1]:
            yield outputs.judge_beams(with_beams)
        yield from self._adapter_effects(run, scored, traces, answers)
        if run.settings.block_reuse and (sharing := [sample for sample in samples if sample.shares_prefix]):
            yield evidence.judge_reuse(sharing)
        yield from rank_evidence(context, run)
        if run.unreached:
            yield Finding("not reached", "passed", "; ".join(run.unreached), {"boundaries": len(run.unreached)})

    def _adapter_effects(
        self, run: Run, scored: Sequence[Scored], traces: Sequence[Trace], answers: Sequence[Answer]
    ) -> Iterator[Finding]:
        for adapter in dict.fromkeys(filter(None, (item.query.adapter for item in scored))):
            own = [n for n, item in enumerate(scored) if item.query.adapter == adapter]
            base = dict(
                zip(
                    own,
                    self._score(self._exact(run), [replace(scored[n].query, adapter=None) for n in own]),
                    strict=True,
                )
            )
            from_base = [scored[n].distance(base[n]) for n in own]
            effects = [distance(answers[n].logprobs, base[n].logprobs) for n in own]
            stray = self._context.compute("stray_keys", self._exact(run), adapter)
            yield evidence.judge_adapter_effect(adapter.name, [traces[n] for n in own], from_base, effects, stray)

    def _traces(self, scored: Sequence[Scored], exact: Scorer, *controls: Scorer) -> tuple[list[Trace], list[Answer]]:
        queries = [item.query for item in scored]
        answers = self._score(exact, queries)
        if not all(np.isfinite(answer.logprobs).all() for answer in answers):
            raise Inconclusive("the reference itself gives NaN or infinity. Check its weights and its reference_dtype.")
        rows = zip(scored, answers, *(self._score(control, queries) for control in controls), strict=True)
        return [item.trace(answer, controlled) for item, answer, *controlled in rows], answers

    def _score(self, scorer: Scorer, queries: Sequence[Query]) -> list[Answer]:
        answers: list[Answer] = self._context.compute("score", scorer, queries)
        return answers

    def _exact(self, run: Run) -> Scorer:
        """The original model, or for a quantized engine the simulation of its checkpoint."""
        export = self._context.artifacts.engine(run.settings) if run.settings.quantized else None
        return replace(self._context.original, export=export, weights_only=run.weights_only)

    def _control(self, run: Run) -> Scorer:
        return replace(self._exact(run), dtype=run.settings.dtype, attention=run.settings.attention, control=True)
