"""Was each token one that the request's settings allow, given the engine's own log-probabilities?"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from enginegate.contract import Floats, Output, Request, Scores
from enginegate.gates.outputs import first_difference
from enginegate.gates.probes import FORCED
from enginegate.gates.probing import Sample
from enginegate.gates.verdict import ALPHA, Finding

TIE = 1e-4
"""Log-probabilities that are this close count as equal."""
TOP_P_SLACK = 10 * TIE
"""How far the tokens that are likelier than the chosen one may together exceed top-p."""
LEAST_PENALTY_SLACK = 0.25
"""How far below the best a penalised token may always lie, in nats."""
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
"""The temperature that an engine with each mistake would use, given the one that was asked for."""


@dataclass(frozen=True)
class Draws:
    """One sequence's generated tokens, with the engine's own scores of them."""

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
    """Look for a token that its settings forbid. If there is none, test the temperatures and the seeds.

    `level_error` is the furthest that the control's normaliser lies from the reference's.
    """
    free = [draws for draws in sequences if _chose_freely(draws.request)]
    problems = []
    for draws in free:
        no_noise = np.zeros_like(draws.normaliser)
        if problem := next(forbidden(draws.sample, draws.scores, draws.normaliser, no_noise, level_error), None):
            problems.append(f"{draws.sample.name}: {problem}")
    if not problems:
        longest = longest_seeded_prompt or math.inf
        seeded = [draws for draws in free if len(draws.sample.completion.prompt_tokens) <= longest]
        problems = [*_wrong_temperature(free), *_wrong_seeds(seeded)]
    return Finding.of("sampling", problems, f"{len(free)} sequences chose their tokens as their settings say")


def forbidden(
    sample: Sample, scores: Scores, normaliser: Floats, noise: Floats, level_error: float = 0.0
) -> Iterator[str]:
    """Describe each token that the request's settings do not allow, given these scores.

    `noise` is how far, at each step, the scores may be from those that the engine chose by.
    """
    request = sample.request
    settings = request.sampling
    forced = [token for token, bias in request.logit_bias if bias >= FORCED]
    seen = set(sample.completion.prompt_tokens)
    for step, (ids, logprobs) in enumerate(zip(scores.ids, scores.logprobs, strict=True)):
        likeliest = logprobs[1:]
        better = likeliest[likeliest > logprobs[0] + TIE + noise[step]]
        if request.logit_bias:
            if forced and ids[0] not in forced:
                yield f"token {step} ignored the logit bias"
        elif settings.repetition_penalty != 1:
            penalty = settings.repetition_penalty
            # One row for each level at which the engine's logits may lie.
            logits = logprobs + normaliser[step] + _LEVELS * level_error
            penalised = np.where(logits > 0, logits / penalty, logits * penalty)
            logits = np.where(np.isin(ids, list(seen)), penalised, logits)
            magnified_noise = noise[step] * max(penalty, 1 / penalty)
            slack = LEAST_PENALTY_SLACK + PENALTY_SLACK * abs(normaliser[step]) + magnified_noise
            beaten_at_every_level = (logits[:, 0] < logits.max(axis=1) - slack).all()
            if not settings.temperature and beaten_at_every_level:
                yield f"token {step} is not the best under a repetition penalty of {penalty:g}"
        elif not settings.temperature and len(better):
            yield f"greedy token {step} is not the engine's likeliest"
        elif settings.top_k and len(better) >= settings.top_k:
            yield f"token {step} is outside the top {settings.top_k}"
        elif settings.temperature == 1 and np.exp(better - noise[step]).sum() > settings.top_p + TOP_P_SLACK:
            yield f"token {step} is outside the top-p of {settings.top_p:g}"
        seen.add(ids[0])


def _chose_freely(request: Request) -> bool:
    return request.beams == 1 and not request.processor and not request.guide


def _fully_known(draws: Draws) -> bool:
    """Whether the reported top tokens hold the whole distribution that was sampled from."""
    settings = draws.request.sampling
    plain = settings.top_p == 1 and settings.repetition_penalty == 1 and not draws.request.logit_bias
    reported = draws.scores.ids.shape[1] - 1
    return plain and settings.temperature > 0 and 0 < settings.top_k < reported


def _log_likelihood(draws: Draws, temperature: float) -> float:
    """How likely the tokens are under the request's top-k at this temperature."""
    chosen = draws.scores.logprobs[:, 0]
    likeliest = draws.scores.logprobs[:, 1:]
    last_allowed = likeliest[:, [draws.request.sampling.top_k - 1]]
    allowed = np.where(likeliest >= last_allowed, likeliest, -np.inf)
    return float((chosen / temperature - np.logaddexp.reduce(allowed / temperature, axis=1)).sum())


def _wrong_temperature(sequences: Sequence[Draws]) -> Iterator[str]:
    """Describe each mistaken temperature that explains the tokens far better than the one that was asked for.

    A likelihood ratio exceeds 1/a with probability at most a (Ville's inequality), whatever the model.
    """
    # A request sent twice draws the same tokens twice, which is one piece of evidence.
    distinct = {(draws.request.prompt, draws.request.sampling): draws for draws in sequences if _fully_known(draws)}
    groups = {"every request": list(distinct.values())}
    for draws in distinct.values():
        groups.setdefault(f"temperature {draws.request.sampling.temperature:g}", []).append(draws)
    for name, group in groups.items():
        for mistake, mistaken in _WRONG_TEMPERATURES.items():
            evidence = sum(_log_ratio(draws, mistaken) for draws in group)
            if evidence > -math.log(ALPHA):
                yield f"{name}: the tokens are e^{evidence:.0f} times likelier if the temperature was {mistake}"


def _log_ratio(draws: Draws, mistaken: Callable[[float], float]) -> float:
    asked = draws.request.sampling.temperature
    return _log_likelihood(draws, mistaken(asked)) - _log_likelihood(draws, asked)


def _wrong_seeds(sequences: Sequence[Draws]) -> Iterator[str]:
    """Among requests that differ at most in their seeds, describe each pair whose seeds had the wrong effect."""
    for first, second in itertools.combinations(filter(_fully_known, sequences), 2):
        if _unseeded(first.request) != _unseeded(second.request):
            continue
        pair = f"{first.sample.name} and {second.sample.name}"
        if first.request.sampling.seed != second.request.sampling.seed:
            if first.output.tokens == second.output.tokens and _too_unlikely_to_repeat(first):
                yield f"{pair} have different seeds but the same tokens"
        elif first.sample.batch == second.sample.batch:
            step = first_difference(first.output.tokens, second.output.tokens)
            # Kernels that are not deterministic may tip a draw; that shows in the log-probabilities.
            if step is not None and np.array_equal(first.scores.logprobs[step, 1:], second.scores.logprobs[step, 1:]):
                yield f"{pair} have the same seed but differ from token {step}"


def _too_unlikely_to_repeat(draws: Draws) -> bool:
    return _log_likelihood(draws, draws.request.sampling.temperature) < math.log(ALPHA)


def _unseeded(request: Request) -> Request:
    return replace(request, sampling=replace(request.sampling, seed=0))
