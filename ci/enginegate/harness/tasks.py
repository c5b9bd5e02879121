"""Puts an accuracy task's examples to an engine, and to the reference."""

from collections.abc import Sequence
from dataclasses import dataclass

from enginegate.artifacts.datasets import examples_of
from enginegate.contract import Adapter, Completion, Generated, Request
from enginegate.errors import CheckFailed
from enginegate.gates.accuracy import task_prompt
from enginegate.gates.probing import length_limits
from enginegate.harness.context import CaseContext
from enginegate.harness.engine import EngineHandle
from enginegate.harness.remote import reference_worker
from enginegate.plan.schema import Task

_ANSWER_TOKENS = 8
_BUNDLED_SUMMARY_TOKENS = 32
_SUMMARY_TOKENS = 100
"""As in TensorRT-LLM's examples/summarize.py, so that its published floors apply."""


@dataclass(frozen=True)
class TaskRun:
    """What the engine and the reference each wrote for the examples of an accuracy task."""

    answers: Sequence[str]
    engine: Sequence[Completion]
    reference: Sequence[Generated]

    @property
    def texts(self) -> tuple[list[str], list[str]]:
        """The engine's and the reference's."""
        return [done.outputs[0].text for done in self.engine], [done.text for done in self.reference]


def run_task(context: CaseContext, engine: EngineHandle, task: Task, adapter: Adapter | None = None) -> TaskRun:
    """Put a task's examples to the engine and to the reference."""
    answers, requests, completions = put_task(context, engine, task, adapter)
    generated = context.compute(reference_worker.generate, context.original, requests, context.facts.end_tokens)
    return TaskRun(answers, completions, generated)


def put_task(
    context: CaseContext, engine: EngineHandle, task: Task, adapter: Adapter | None = None
) -> tuple[list[str], list[Request], list[Completion]]:
    """Put a task's examples to the engine. Returns the right answers, the requests, and what the engine wrote."""
    engine = engine.able_to("token ids")
    examples = examples_of(task)
    steps = _output_tokens(task)
    max_length, max_prompt = length_limits(context.facts, engine.settings, engine.profile())
    longest = min(task.max_input_tokens, max_prompt, max_length - steps)
    prompts = context.encode([task_prompt(task, example.prompt) for example in examples])
    requests = [Request(prompt[:longest], steps, adapter=adapter, ignore_eos=False) for prompt in prompts]
    size = engine.settings.max_batch_size
    completions = []
    for start in range(0, len(requests), size):
        completions += engine.generate(requests[start : start + size])
    if refused := [done.error for done in completions if not done.outputs]:
        raise CheckFailed(f"the engine refused {len(refused)} examples: {refused[0]}")
    return [example.answer for example in examples], requests, completions


def _output_tokens(task: Task) -> int:
    if task.max_tokens:
        return task.max_tokens
    if task.kind == "exact_match":
        return _ANSWER_TOKENS
    return _BUNDLED_SUMMARY_TOKENS if task.data == "bundled" else _SUMMARY_TOKENS
