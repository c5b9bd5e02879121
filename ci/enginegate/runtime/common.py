"""What the runtime checks share."""

from collections.abc import Iterable, Sequence
from typing import Any

from enginegate.contract import Completion, Request, Tokens
from enginegate.gates.probing import Probe, Run
from enginegate.gates.verdict import Finding, Verdict
from enginegate.harness.deferring import reference_for
from enginegate.harness.engine import EngineHandle

_NEAR_TIE = {"float16": 2.0**-5, "bfloat16": 2.0**-2}
"""Two steps of a logit between 16 and 32, in each precision."""


def short_requests(engine: EngineHandle, count: int, max_tokens: int = 8, **options: Any) -> list[Request]:
    """Plain requests. They are shorter than a cache block, so that sending one again repeats the same arithmetic."""
    facts = engine.context.facts
    return [Request(facts.start + facts.passages[n][: 6 + 3 * n], max_tokens, **options) for n in range(count)]


def send(engine: EngineHandle, name: str, requests: Sequence[Request]) -> Run:
    """Send requests as a probe of that name, so that the reference can judge them."""
    return engine.run(Probe(name, lambda context: context.send(*requests), varies=False))


def judged(engine: EngineHandle, run: Run) -> list[Finding]:
    """The reference's findings on a run."""
    verdict = reference_for(engine.context).judge(run)
    engine.context.check.verdicts.remove(verdict)  # the caller's own verdict takes these findings over
    return list(verdict.findings)


def conclude(engine: EngineHandle, gate: str, problems: Iterable[str], otherwise: str, *more: Finding) -> Verdict:
    """The verdict of a runtime check: failed with its problems, or else passed with the words in `otherwise`."""
    return engine.context.conclude([Finding.of(gate, list(problems), otherwise), *more])


def tokens_of(completions: Iterable[Completion]) -> list[Tokens | None]:
    return [completion.outputs[0].tokens if completion.outputs else None for completion in completions]


def differ(engine: EngineHandle, first: Sequence[Completion], second: Sequence[Completion]) -> bool:
    """Whether two batches have other tokens. In half precision they may part at a near tie, which is no fault."""
    if len(first) != len(second) or not all(done.outputs for done in (*first, *second)):
        return True
    for earlier, later in zip(first, second, strict=True):
        one = earlier.outputs[0]
        other = later.outputs[0]
        step = next((n for n, (a, b) in enumerate(zip(one.tokens, other.tokens, strict=False)) if a != b), None)
        if step is None and one.tokens == other.tokens:
            continue
        if step is None or one.scores is None or engine.settings.dtype == "float32":
            return True
        ids = one.scores.ids[step]
        logprobs = one.scores.logprobs[step]
        if not (logprobs[ids == other.tokens[step]] >= logprobs[0] - _NEAR_TIE[engine.settings.dtype]).any():
            return True
    return False


def completions_of(run: Run) -> list[Completion]:
    return [sample.completion for sample in run.samples]
