"""What the runtime checks share."""

from collections.abc import Iterable, Sequence
from typing import Any

from enginegate.contract import Completion, Request, Tokens
from enginegate.gates.probing import Probe, Run
from enginegate.gates.verdict import Finding, Verdict
from enginegate.harness.engine import EngineHandle
from enginegate.harness.reference import ReferenceHandle

# Two steps of a logit between 16 and 32.
_NEAR_TIE = {"float16": 2.0**-5, "bfloat16": 2.0**-2}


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


def differ(engine: EngineHandle, first: Sequence[Completion], second: Sequence[Completion]) -> bool:
    """In half precision another batch or kernel may tip a near tie, and the outputs then part for no fault."""
    if len(first) != len(second) or not all(done.outputs for done in (*first, *second)):
        return True
    for one, other in ((a.outputs[0], b.outputs[0]) for a, b in zip(first, second, strict=True)):
        step = next((n for n, (a, b) in enumerate(zip(one.tokens, other.tokens, strict=False)) if a != b), None)
        if step is None and one.tokens == other.tokens:
            continue
        if step is None or one.scores is None or engine.settings.dtype == "float32":
            return True
        ids, logprobs = one.scores.ids[step], one.scores.logprobs[step]
        if not (logprobs[ids == other.tokens[step]] >= logprobs[0] - _NEAR_TIE[engine.settings.dtype]).any():
            return True
    return False


def completions_of(run: Run) -> list[Completion]:
    return [sample.completion for sample in run.samples]
