"""Runs an accuracy task on the engine and on the reference."""

from collections.abc import Sequence
from dataclasses import dataclass

from enginegate.contract import Adapter, Completion, Generated, Request
from enginegate.data.tasks import examples_of
from enginegate.errors import CheckFailed
from enginegate.gates.accuracy import task_prompt
from enginegate.gates.run import length_limits
from enginegate.harness.context import CaseContext
from enginegate.harness.engine import EngineHandle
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
