"""The `reference` fixture of a recording run, which notes each question, and the answering of those questions later."""

import copy
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from enginegate.contract import ModelFacts
from enginegate.errors import Unsupported
from enginegate.gates import outputs
from enginegate.gates.probing import Run
from enginegate.gates.verdict import Finding, Verdict
from enginegate.harness import direction
from enginegate.harness.artifacts import Artifacts
from enginegate.harness.context import CaseContext
from enginegate.harness.engine import EngineHandle, measures_ranks
from enginegate.harness.pending import OpenQuestion, Pending, RunQuestion, ScalesQuestion, TaskQuestion
from enginegate.harness.reference import ReferenceHandle
from enginegate.harness.remote import reference_worker
from enginegate.harness.scoring import NO_EXPORT, NO_ORIGINAL
from enginegate.harness.session import Session
from enginegate.harness.tasks import put_task
from enginegate.plan.case import Case
from enginegate.plan.schema import Task
from enginegate.plan.settings import Settings


def reference_for(context: CaseContext) -> ReferenceHandle:
    """The handle through which a case's runs are judged: at once, or in a recording run later."""
    return DeferringReference(context) if context.session.recording else ReferenceHandle(context)


class DeferringReference(ReferenceHandle):
    """Reads no weights. Each verdict holds the question, in the place of its findings."""

    def prepare(self, runs: Sequence[Run], for_quality: Sequence[Run] = ()) -> None:
        """`judge` prepares for all of a case's runs."""

    def judge(self, run: Run) -> Verdict:
        return self._defer("execution", run)

    def judge_quality(self, run: Run) -> Verdict:
        return self._defer("quality", run)

    def judge_direction(self, engine: EngineHandle) -> Verdict:
        """Whether the verdict is open will be known only when the engine is gone, so more text is sent now."""
        run = direction.pool(engine)
        for probe in direction.MORE_TEXT:
            run.samples += direction.send(engine, probe)
        return self._defer("direction", run)

    def judge_accuracy(self, engine: EngineHandle, *tasks: Task) -> Verdict:
        context = self._context
        findings = []
        for task in tasks or context.case.tasks:
            answers, requests, completions = put_task(context, engine, task)
            texts = [done.outputs[0].text for done in completions]
            findings.append(Pending(TaskQuestion(task=task, answers=answers, requests=requests, texts=texts)))
        return context.conclude(findings)

    def judge_scales(self) -> Verdict:
        context = self._context
        case = context.case
        if not case.has_original:
            raise Unsupported(NO_ORIGINAL)
        export = context.artifacts.export(case.settings)
        if export is None:
            raise Unsupported(f"{NO_EXPORT}, so its scales are out of reach")
        is_built_here = not (case.engine or case.shape.quantized)
        source = context.artifacts.source if is_built_here else context.artifacts.reference
        return context.conclude([Pending(ScalesQuestion(export=export, source=source))])

    def _defer(self, kind: Literal["execution", "quality", "direction"], run: Run) -> Verdict:
        context = self._context
        run.judged = True
        form = outputs.judge_form(run.samples, run.full_scores)
        if form.outcome != "passed":  # that takes no weights to see, and such answers may not fit the file's format
            return context.conclude([form])
        question = RunQuestion(
            kind=kind,
            run=copy.copy(run),
            export=context.artifacts.export(run.settings),
            layer_weights=context.artifacts.layer_weights(run.settings) if measures_ranks(run) else None,
        )
        question.run.samples = list(run.samples)  # the test may go on to change its own
        return context.conclude([Pending(question)])


class RecordedArtifacts(Artifacts):
    """A recorded case's folders, as they were found on this machine. It fetches and builds nothing."""

    def __init__(self, context: CaseContext, reference: Path, questions: Sequence[OpenQuestion]) -> None:
        super().__init__(context.session, context.case, context.placement)
        self.reference = reference
        self.source = reference
        self.sources = ""
        self._exports: dict[Settings, Path | None] = {}
        self._layer_weights: dict[Settings, int] = {}
        for question in questions:
            if isinstance(question, ScalesQuestion):
                self.source = question.source
                self._exports[context.case.settings] = question.export
            elif isinstance(question, RunQuestion):
                self._exports[question.run.settings] = question.export
                if question.layer_weights is not None:
                    self._layer_weights[question.run.settings] = question.layer_weights

    def checkpoints_at_hand(self) -> tuple[Path, Path] | None:
        """The model under test is here only if it was quantized. The case's own paths are another machine's."""
        if self._case.engine or self._case.shape.quantized:
            export = self._exports.get(self._case.settings)
            return (export, self.reference) if export else None
        return self.source, self.reference

    def export(self, settings: Settings) -> Path | None:
        return self._exports[settings]

    def layer_weights(self, settings: Settings) -> int:
        return self._layer_weights[settings]


class RecordedCase(CaseContext):
    """A case while its recorded questions are answered. It has a reference, and no engine."""

    def __init__(self, session: Session, case: Case, reference: Path, questions: Sequence[OpenQuestion]) -> None:
        super().__init__(session, case)
        self.artifacts = RecordedArtifacts(self, reference, questions)
        self._questions = questions

    @functools.cached_property
    def facts(self) -> ModelFacts:
        """The boundaries of the model under test matter only to probes."""
        return self.ask_reference(reference_worker.facts, self.artifacts.reference)

    def prepare(self) -> None:
        """Have the reference work on all the case's runs at once, so that it reads a streamed model only once."""
        asked = [question for question in self._questions if isinstance(question, RunQuestion)]
        runs = [question.run for question in asked if question.kind == "execution"]
        for_quality = [question.run for question in asked if question.kind == "quality"]
        if asked:
            ReferenceHandle(self).prepare(runs, for_quality)

    def answer(self, question: OpenQuestion) -> Sequence[Finding]:
        """The findings that the recording run would have got."""
        reference = ReferenceHandle(self)
        if isinstance(question, TaskQuestion):
            return [reference.judge_task(question.task, question.answers, question.requests, question.texts)]
        if isinstance(question, ScalesQuestion):
            verdict = reference.judge_scales()
        elif question.kind == "quality":
            verdict = reference.judge_quality(question.run)
        elif question.kind == "direction":
            verdict = reference.judge_pooled(question.run)
        else:
            verdict = reference.judge(question.run)
        self.check.verdicts.remove(verdict)  # the recorded verdict takes these findings over
        return verdict.findings
