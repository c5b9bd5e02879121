"""Keeps, for the report, where a check's engine strayed from the reference."""

import functools
from collections.abc import Sequence

from enginegate.contract import Answer
from enginegate.gates.divergence import Compared, divergence
from enginegate.gates.traces import Trace
from enginegate.gates.verdict import Finding
from enginegate.harness.context import CaseContext
from enginegate.harness.scoring import Scored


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
