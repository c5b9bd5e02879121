"""What the runtime checks share."""

from collections.abc import Iterable, Sequence
from typing import Any

from enginegate.contract import Completion, Request, Tokens
from enginegate.gates.run import Probe, Run
from enginegate.gates.verdict import Finding, Verdict
from enginegate.harness.engine import EngineHandle
from enginegate.harness.reference import ReferenceHandle


def short_requests(engine: EngineHandle, count: int, max_tokens: int = 8, **options: Any) -> list[Request]:
    """Shorter than a cache block, so that sending one again repeats the same arithmetic."""
    facts = engine.context.facts
    return [Request(facts.start + facts.passages[n][: 6 + 3 * n], max_tokens, **options) for n in range(count)]


def send(engine: EngineHandle, name: str, requests: Sequence[Request]) -> Run:
    return engine.run(Probe(name, lambda bench: bench.send(*requests), varies=False))


def judged(engine: EngineHandle, run: Run) -> list[Finding]:
    verdict = ReferenceHandle(engine.context).judge(run)
    engine.context.verdicts.remove(verdict)  # the caller's own verdict takes these findings over
    return list(verdict.findings)


def conclude(engine: EngineHandle, gate: str, problems: Iterable[str], otherwise: str, *more: Finding) -> Verdict:
    return engine.context.conclude([Finding.of(gate, list(problems), otherwise), *more])


def tokens_of(completions: Iterable[Completion]) -> list[Tokens | None]:
    return [completion.outputs[0].tokens if completion.outputs else None for completion in completions]


def completions_of(run: Run) -> list[Completion]:
    return [sample.completion for sample in run.samples]
