"""The `reference` fixture: judges runs against the reference model and its control."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from enginegate.artifacts.datasets import examples_of
from enginegate.contract import TOP_LOGPROBS, Adapter, Answer, Completion, Generated, Query, Request, Scorer
from enginegate.errors import CheckFailed, Inconclusive, Unsupported
from enginegate.gates import accuracy, choices, evidence, fidelity, outputs, quantization, sampling
from enginegate.gates.accuracy import task_prompt
from enginegate.gates.divergence import Compared, divergence
from enginegate.gates.probing import Run, length_limits
from enginegate.gates.traces import Trace, distance
from enginegate.gates.verdict import Finding, Verdict, with_known_gaps
from enginegate.harness.context import CaseContext
from enginegate.harness.engine import EngineHandle, rank_evidence
from enginegate.harness.scoring import NO_EXPORT, Scored, Scorers, Unscored, scored_outputs, unscored_outputs
from enginegate.plan.schema import Task


@dataclass(frozen=True)
class TaskRun:
    answers: Sequence[str]
    engine: Sequence[Completion]
    reference: Sequence[Generated]

    @property
    def texts(self) -> tuple[list[str], list[str]]:
        """The engine's and the reference's."""
        return [done.outputs[0].text for done in self.engine], [done.text for done in self.reference]


def run_task(context: CaseContext, engine: EngineHandle, task: Task, adapter: Adapter | None = None) -> TaskRun:
    engine = engine.able_to("token ids")
    examples, facts = examples_of(task), context.facts
    steps = task.max_tokens or (8 if task.kind == "exact_match" else 32 if task.data == "bundled" else 100)
    max_length, max_prompt = length_limits(facts, engine.settings, engine.profile())
    longest = min(task.max_input_tokens, max_prompt, max_length - steps)
    prompts = context.encode([task_prompt(task, example.prompt) for example in examples])
    requests = [Request(prompt[:longest], steps, adapter=adapter, ignore_eos=False) for prompt in prompts]
    size = engine.settings.max_batch_size
    completions = [done for at in range(0, len(requests), size) for done in engine.generate(requests[at : at + size])]
    if refused := [done.error for done in completions if not done.outputs]:
        raise CheckFailed(f"the engine refused {len(refused)} examples: {refused[0]}")
    generated = context.compute("generate", context.original, requests, facts.end_tokens)
    return TaskRun([example.answer for example in examples], completions, generated)


def note_divergence(
    context: CaseContext,
    finding: Finding,
    scored: Sequence[Scored],
    traces: Sequence[Trace],
    answers: Sequence[Answer],
    spread: float,
) -> None:
    """A check may judge several runs. The first to fail is kept, or else the last."""
    if context.divergence and context.divergence["tokens"]:
        return
    rows = zip(scored, traces, answers, strict=True)
    compared = [Compared(trace, item.query, item.logprobs, answer.logprobs) for item, trace, answer in rows]
    decode = functools.partial(context.ask_reference, "decode", context.artifacts.reference)
    context.divergence = divergence(compared, spread, finding.outcome == "failed", decode)


class ReferenceHandle:
    def __init__(self, context: CaseContext) -> None:
        self._context = context

    def judge(self, run: Run) -> Verdict:
        """Did the engine do what was asked, and compute what its checkpoint says?"""
        return self._context.conclude(self._findings(run))

    def judge_quality(self, run: Run) -> Verdict:
        """Did quantization cost no more than plain rounding would, and no more than the suite's budget?"""
        if (form := outputs.judge_form(run.samples, run.full_scores)).outcome != "passed":
            return self._context.conclude([form])
        scorers = Scorers(self._context, run)
        nearest = replace(scorers.control, round_to_nearest=True, control=False)
        if not (scored := scored_outputs(run.samples)):
            raise Unsupported("the engine gives no log-probabilities, from which a recipe's cost is measured")
        traces, _ = self._traces(scored, self._context.original, nearest)
        findings = [quantization.judge_quality(traces, self._context.case.quality_budget)]
        if run.settings.kv_cache and not scorers.opaque:
            calibrated, _ = self._traces(scored, scorers.exact, scorers.control)
            default = self._score(replace(scorers.exact, default_kv_scales=True), [item.query for item in scored])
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
        simulation = Scorers(context, Run(context.case.settings)).exact
        if simulation.export is None:
            raise Unsupported(f"{NO_EXPORT}, so its scales are out of reach")
        source = context.artifacts.reference if context.case.engine else context.artifacts.source
        sequences = [context.facts.start + passage[:64] for passage in context.facts.passages[::3]]
        layers, ranges = context.compute("audit_export", simulation, source, sequences)
        return context.conclude([quantization.judge_scales(layers, ranges, from_source=not context.case.engine)])

    def _findings(self, run: Run) -> Iterator[Finding]:
        context, samples = self._context, run.samples
        if (form := outputs.judge_form(samples, run.full_scores)).outcome != "passed":
            yield form
            return
        folder, needed = context.artifacts.reference, outputs.texts_needed(samples)
        expected = context.encode([sample.request.prompt for sample in samples])
        if (prompts := outputs.judge_prompts(samples, expected)).outcome != "passed":
            yield prompts
            return
        texts = dict(zip(needed, context.ask_reference("decode", folder, needed), strict=True))

        scored, unscored = scored_outputs(samples), unscored_outputs(samples)
        fed = [item.query.tokens for item in scored] + [item.output.tokens for item in unscored]
        if any(max(tokens) >= context.facts.vocab for tokens in fed):
            yield Finding("outputs", "failed", f"a generated token is outside the vocabulary of {context.facts.vocab}")
            return
        scorers = Scorers(context, run)
        traces, answers = self._traces(scored, scorers.exact, *scorers.controls)
        if scored:
            earlier = context.passed.setdefault((run.settings, run.weights_only), [])
            finding = fidelity.judge_fidelity(traces, scorers.blind, scorers.spread, earlier)
            yield with_known_gaps(scorers.qualified(finding), run.profile.known_gaps)
            earlier += traces if finding.outcome == "passed" else []
            note_divergence(context, finding, scored, traces, answers, scorers.spread)
        if unscored:
            finding = scorers.qualified(self._choices(scorers, unscored, alone=not scored))
            yield with_known_gaps(finding, run.profile.known_gaps)
        steps = [(s.sample, s.generated, a) for s, a in zip(scored, answers, strict=True) if s.generated]
        if draws := [sampling.Draws(sample, own, a.normaliser[-len(own.ids) :]) for sample, own, a in steps]:
            level_error = self._level_error(scorers, scored, answers)
            finding = sampling.judge_sampling(draws, level_error, run.profile.longest_seeded_prompt)
            yield with_known_gaps(finding, run.profile.known_gaps)
        finding = outputs.judge_stopping(samples, context.facts.end_tokens, texts)
        yield with_known_gaps(finding, run.profile.known_gaps)
        if with_beams := [sample for sample in samples if sample.request.beams > 1]:
            yield outputs.judge_beams(with_beams)
        yield from self._adapter_effects(scorers, scored, traces, answers)
        yield from self._adapter_choices(scorers, unscored, {item.query.adapter for item in scored})
        unreached = list(run.unreached)
        if run.settings.block_reuse and (sharing := [sample for sample in samples if sample.shares_prefix]):
            if "reuse counts" in run.profile.lacks:
                unreached.append(f"proof that a prefix was reused ({run.profile.lacks['reuse counts']})")
            else:
                yield evidence.judge_reuse(sharing, run.counts.get(sharing[0].probe, {}).get("reused tokens", 0))
        if "drafted tokens" in run.profile.counted:
            drafted = sum(moved["drafted tokens"] for moved in run.counts.values())
            accepted = sum(moved["accepted tokens"] for moved in run.counts.values())
            yield evidence.describe_speculation(drafted, accepted)
        if 0 < run.profile.most_scores < TOP_LOGPROBS:
            unreached.append(f"full scores ({run.profile.lacks['full scores']})")
        if not scored and not unscored:
            unreached.append("the reference, since these steered outputs have no scores")
        yield from rank_evidence(context, run)
        if unreached:
            yield Finding("not reached", "passed", "; ".join(unreached), {"boundaries": len(unreached)})

    def _level_error(self, scorers: Scorers, scored: Sequence[Scored], answers: Sequence[Answer]) -> float:
        """Log-probabilities hide a shift of all logits, which only a penalty feels."""
        if all(item.sample.request.sampling.repetition_penalty == 1 for item in scored):
            return 0.0
        errors = [
            abs(controlled.normaliser - answer.normaliser)
            for control in scorers.controls
            for answer, controlled in zip(answers, self._score(control, [item.query for item in scored]), strict=True)
        ]
        return float(np.nan_to_num(np.concatenate(errors), posinf=0).max())  # fidelity reports an overflow

    def _choices(
        self, scorers: Scorers, unscored: Sequence[Unscored], alone: bool = True, base: bool = False
    ) -> Finding:
        queries = [replace(item.query, adapter=None) if base else item.query for item in unscored]
        answers = self._answers(scorers.exact, queries)
        queries = [replace(query, ids=answer.ids, likeliest=0) for query, answer in zip(queries, answers, strict=True)]
        rows = zip(unscored, answers, *(self._score(control, queries) for control in scorers.controls), strict=True)
        chosen = [item.chosen(answer, controlled) for item, answer, *controlled in rows]
        return choices.judge_choices(chosen, scorers.blind, scorers.spread, alone)

    def _adapter_choices(
        self, scorers: Scorers, unscored: Sequence[Unscored], judged: set[Adapter | None]
    ) -> Iterator[Finding]:
        for adapter in dict.fromkeys(item.query.adapter for item in unscored):
            if adapter and adapter not in judged:
                own = [item for item in unscored if item.query.adapter == adapter]
                if stray := self._context.compute("stray_keys", scorers.exact, adapter):
                    yield evidence.stray_adapter(adapter.name, stray)
                else:
                    adapted, base = self._choices(scorers, own), self._choices(scorers, own, base=True)
                    yield choices.judge_adapter_choices(adapter.name, adapted, base)

    def _adapter_effects(
        self, scorers: Scorers, scored: Sequence[Scored], traces: Sequence[Trace], answers: Sequence[Answer]
    ) -> Iterator[Finding]:
        for adapter in dict.fromkeys(filter(None, (item.query.adapter for item in scored))):
            own = [n for n, item in enumerate(scored) if item.query.adapter == adapter]
            base = dict(
                zip(
                    own,
                    self._score(scorers.exact, [replace(scored[n].query, adapter=None) for n in own]),
                    strict=True,
                )
            )
            from_base = [scored[n].distance(base[n]) for n in own]
            effects = [distance(answers[n].logprobs, base[n].logprobs) for n in own]
            stray = self._context.compute("stray_keys", scorers.exact, adapter)
            yield evidence.judge_adapter_effect(adapter.name, [traces[n] for n in own], from_base, effects, stray)

    def _traces(self, scored: Sequence[Scored], exact: Scorer, *controls: Scorer) -> tuple[list[Trace], list[Answer]]:
        queries = [item.query for item in scored]
        answers = self._answers(exact, queries)
        rows = zip(scored, answers, *(self._score(control, queries) for control in controls), strict=True)
        return [item.trace(answer, controlled) for item, answer, *controlled in rows], answers

    def _answers(self, exact: Scorer, queries: Sequence[Query]) -> list[Answer]:
        answers = self._score(exact, queries)
        if not all(np.isfinite(answer.logprobs).all() for answer in answers):
            raise Inconclusive("the reference itself gives NaN or infinity. Check its weights and its reference_dtype.")
        return answers

    def _score(self, scorer: Scorer, queries: Sequence[Query]) -> list[Answer]:
        answers: list[Answer] = self._context.compute("score", scorer, queries)
        return answers
