"""The choices gate, for outputs that lack full scores: could the control's noise explain their tokens?"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from enginegate.contract import Floats, Output, Scores
from enginegate.gates.fidelity import BLIND, MARGIN, SEQUENCE_SPREAD
from enginegate.gates.greedy import GreedyTest
from enginegate.gates.outputs import SCORE_TOLERANCE
from enginegate.gates.probing import Sample
from enginegate.gates.sampling import forbidden
from enginegate.gates.traces import FLOOR, Trace
from enginegate.gates.verdict import Finding, Z


@dataclass(frozen=True, kw_only=True)
class Chosen:
    """One output's tokens, as the reference and the control see them."""

    sample: Sample
    output: Output
    reference: Scores
    normaliser: Floats
    trace: Trace
    """Its `engine` is how far each token lies below the reference's likeliest."""
    chosen_noise: Floats
    """The control's error on each token itself."""

    @property
    def greedy(self) -> bool:
        request = self.sample.request
        steered = request.logit_bias or request.sampling.repetition_penalty != 1
        return request.beams == 1 and not request.sampling.temperature and not steered


def judge_choices(
    outputs: Sequence[Chosen], blind: float = BLIND, spread: float = SEQUENCE_SPREAD, alone: bool = True
) -> Finding:
    """`alone` is false where the fidelity gate judges the same run, and so says whether it can see."""
    if not all(np.isfinite(item.trace.control).all() for item in outputs):
        return Finding("choices", "inconclusive", "the control overflows at this precision. Try a wider dtype.")
    worst = max(float(item.trace.control.max()) for item in outputs)
    problems = [
        f"{item.trace.name}: {problem} under the reference"
        for item in outputs
        for problem in itertools.islice(_not_allowed(item, worst), 1)
    ]
    seen, sensitivity = [], math.inf
    if greedy := [item for item in outputs if item.greedy]:
        test = GreedyTest([(item.trace, item.reference) for item in greedy], spread)
        problems += test.problems()
        seen.append(test.summary())
        sensitivity = test.sensitivity()
    if beams := [item for item in outputs if item.trace.beams and item.output.cumulative_logprob is not None]:
        wrong, visible = _totals(beams, spread)
        problems += wrong
        seen.append(f"{len(beams)} beams have the reference's totals")
        sensitivity = min(sensitivity, visible)
    if others := len(outputs) - len(greedy):
        seen.append(f"{others} sampled, steered or beam outputs hold only tokens that their settings allow")

    figures = {"sensitivity": sensitivity} if math.isfinite(sensitivity) else {}
    if problems:
        return replace(Finding.of("choices", problems, ""), figures=figures)
    summary = "; ".join(seen)
    reach = f"an error of {sensitivity:.2g} nats would have failed" if figures else "an error of any size could pass"
    if sensitivity > blind and alone:
        advice = "Have the engine return log-probabilities, or try a wider precision."
        return Finding(
            "choices",
            "inconclusive",
            f"{summary}. But only {blind:g} nats may go unseen, and {reach}. {advice}",
            figures,
        )
    return Finding("choices", "passed", f"{summary}. Tokens show less than scores do: {reach}", figures)


def _not_allowed(item: Chosen, worst: float) -> Iterator[str]:
    if item.greedy:
        return
    request, noise = item.sample.request, item.trace.control + FLOOR
    # Two tokens trade places when their errors together cover the gap between them.
    slack = MARGIN * np.maximum(Z * math.sqrt(2) * np.maximum(noise, np.median(noise)), 2 * worst)
    if request.beams == 1:
        yield from forbidden(item.sample, item.reference, item.normaliser, slack)
        return
    logprobs, width = item.reference.logprobs, 2 * request.beams + len(request.stop_tokens)
    better = (logprobs[:, 1:] > (logprobs[:, 0] + slack)[:, None]).sum(axis=1)
    for step in np.flatnonzero(better >= width):
        yield f"token {step} is outside the {width} candidates of a beam"


def _totals(beams: Sequence[Chosen], spread: float) -> tuple[list[str], float]:
    """The beams whose totals are wrong, and the typical error of one token that would make them so."""
    pooled = float(np.mean(np.square(np.concatenate([item.chosen_noise for item in beams]))))
    problems, visible = [], []
    for item in beams:
        count, due = len(item.output.tokens), float(item.reference.logprobs[:, 0].sum())
        noise = math.sqrt(max(pooled * count, float(np.square(item.chosen_noise).sum())))
        limit = MARGIN * math.exp(spread) * Z * noise + SCORE_TOLERANCE * count
        visible.append(limit / math.sqrt(count))
        if (total := item.output.cumulative_logprob) is not None and not abs(total - due) <= limit:
            problems.append(f"{item.trace.name} totals {total:.3f}; the reference gives {due:.3f} ± {limit:.2g}")
    return problems, float(np.median(visible))


def judge_adapter_choices(name: str, adapted: Finding, base: Finding) -> Finding:
    """Takes the choices gate's findings on the same tokens, under the adapted model and under the base model."""
    if base.outcome == "failed":
        return Finding("adapter", "passed", f"with {name}, the engine chose tokens that the base model would not")
    if adapted.outcome == "failed":
        return Finding("adapter", "failed", f"the tokens fit the base model and not {name}. The engine ignored it.")
    message = f"the tokens fit the base model as well as {name}. Have the engine return log-probabilities."
    return Finding("adapter", "inconclusive", message)
