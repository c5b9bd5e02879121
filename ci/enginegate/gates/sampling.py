"""Was each token one that the request's settings allow, given the engine's own log-probabilities?"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from enginegate.contract import Floats, Output, Request, Sampling, Scores
from enginegate.gates.probes import FORCED
from enginegate.gates.probing import Sample
from enginegate.gates.verdict import ALPHA, Finding

TIE = 1e-4
PENALTY_SLACK = 0.02
"""A penalty acts on raw logits, whose level is known only from the reference, at best to about this share."""
_LEVELS = np.linspace(-3, 3, 121)[:, None]
"""Where the engine's level may lie, in units of the control's worst error. Under FP8 that is several nats."""
_WRONG_TEMPERATURES: dict[str, Callable[[float], float]] = {
    "ignored": lambda _: 1.0,
    "inverted": lambda temperature: 1 / temperature,
    "halved": lambda temperature: temperature / 2,
    "doubled": lambda temperature: temperature * 2,
    "close to greedy": lambda _: 0.05,
}


@dataclass(frozen=True)
class Draws:
    """One sequence's generated tokens."""

    sample: Sample
    scores: Scores
    normaliser: Floats
    """The reference's, at each step."""

    @property
    def request(self) -> Request:
        return self.sample.request

    @property
    def output(self) -> Output:
        return self.sample.completion.outputs[0]


def judge_sampling(
    sequences: Sequence[Draws], level_error: float = 0.0, longest_seeded_prompt: int | None = None
) -> Finding:
    """`level_error` is the furthest that the control's normaliser lies from the reference's."""
    free = [s for s in sequences if s.request.beams == 1 and not s.request.processor and not s.request.guide]
    problems = [
        f"{s.sample.name}: {problem}"
        for s in free
        for problem in itertools.islice(
            forbidden(s.sample, s.scores, s.normaliser, np.zeros_like(s.normaliser), level_error), 1
        )
    ]
    seeded = [s for s in free if len(s.sample.completion.prompt_tokens) <= (longest_seeded_prompt or math.inf)]
    problems = problems or [*_wrong_temperature(free), *_wrong_seeds(seeded)]
    return Finding.of("sampling", problems, f"{len(free)} sequences chose their tokens as their settings say")


def forbidden(
    sample: Sample, scores: Scores, normaliser: Floats, noise: Floats, level_error: float = 0.0
) -> Iterator[str]:
    """`noise` is how far, at each step, the scores may be from those that the engine chose by."""
    request, settings = sample.request, sample.request.sampling
    forced = [token for token, bias in request.logit_bias if bias >= FORCED]
    seen = set(sample.completion.prompt_tokens)
    for step, (ids, logprobs) in enumerate(zip(scores.ids, scores.logprobs, strict=True)):
        better = logprobs[1:][logprobs[1:] > logprobs[0] + TIE + noise[step]]
        if request.logit_bias:
            if forced and ids[0] not in forced:
                yield f"token {step} ignored the logit bias"
        elif settings.repetition_penalty != 1:
            penalty, logits = settings.repetition_penalty, logprobs + normaliser[step] + _LEVELS * level_error
            penalised = np.where(logits > 0, logits / penalty, logits * penalty)
            logits = np.where(np.isin(ids, list(seen)), penalised, logits)
            slack = 0.25 + PENALTY_SLACK * abs(normaliser[step]) + noise[step] * max(penalty, 1 / penalty)
            if not settings.temperature and (logits[:, 0] < logits.max(axis=1) - slack).all():
                yield f"token {step} is not the best under a repetition penalty of {penalty:g}"
        elif not settings.temperature and len(better):
            yield f"greedy token {step} is not the engine's likeliest"
        elif settings.top_k and len(better) >= settings.top_k:
            yield f"token {step} is outside the top {settings.top_k}"
        elif settings.temperature == 1 and np.exp(better - noise[step]).sum() > settings.top_p + 10 * TIE:
            yield f"token {step} is outside the top-p of {settings.top_p:g}"
        seen.add(ids[0])


def _fully_known(draws: Draws) -> bool:
    """Whether the reported top tokens hold the whole distribution that was sampled from."""
    settings = draws.request.sampling
    plain = settings.top_p == 1 and settings.repetition_penalty == 1 and not draws.request.logit_bias
    return plain and settings.temperature > 0 and 0 < settings.top_k < draws.scores.ids.shape[1] - 1


def _log_likelihood(draws: Draws, temperature: float) -> float:
    logprobs = draws.scores.logprobs
    top = logprobs[:, 1:]
    allowed = np.where(top >= top[:, [draws.request.sampling.top_k - 1]], top, -np.inf)
    return float((logprobs[:, 0] / temperature - np.logaddexp.reduce(allowed / temperature, axis=1)).sum())


def _wrong_temperature(sequences: Sequence[Draws]) -> Iterator[str]:
    """A likelihood ratio exceeds 1/a with probability at most a (Ville's inequality), whatever the model."""
    # A request sent twice draws the same tokens twice, which is one piece of evidence.
    known = list({(s.request.prompt, s.request.sampling): s for s in sequences if _fully_known(s)}.values())
    groups: dict[str, list[Draws]] = {"every request": known}
    for draws in known:
        groups.setdefault(f"temperature {draws.request.sampling.temperature:g}", []).append(draws)
    for (name, group), (mistake, wrong) in itertools.product(groups.items(), _WRONG_TEMPERATURES.items()):
        asked = [(draws, draws.request.sampling.temperature) for draws in group]
        evidence = sum(_log_likelihood(draws, wrong(t)) - _log_likelihood(draws, t) for draws, t in asked)
        if evidence > -math.log(ALPHA):
            yield f"{name}: the tokens are e^{evidence:.0f} times likelier if the temperature was {mistake}"


def _wrong_seeds(sequences: Sequence[Draws]) -> Iterator[str]:
    for first, second in itertools.combinations(filter(_fully_known, sequences), 2):
        if replace(first.request, sampling=_unseeded(first)) != replace(second.request, sampling=_unseeded(second)):
            continue
        one, other, pair = first.output, second.output, f"{first.sample.name} and {second.sample.name}"
        if first.request.sampling.seed != second.request.sampling.seed:
            if one.tokens == other.tokens and _log_likelihood(first, first.request.sampling.temperature) < math.log(
                ALPHA
            ):
                yield f"{pair} have different seeds but the same tokens"
        elif first.sample.batch == second.sample.batch:
            step = next((n for n, (a, b) in enumerate(zip(one.tokens, other.tokens, strict=False)) if a != b), None)
            # Kernels that are not deterministic may tip a draw; that shows in the log-probabilities.
            if step is not None and np.array_equal(first.scores.logprobs[step, 1:], second.scores.logprobs[step, 1:]):
                yield f"{pair} have the same seed but differ from token {step}"


def _unseeded(draws: Draws) -> Sampling:
    return replace(draws.request.sampling, seed=0)
