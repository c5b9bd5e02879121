"""Finds the settings that a server openly refuses, so that probes leave them out and say so."""

from collections.abc import Callable
from dataclasses import replace

from enginegate.backends.openai.vocabulary import Vocabulary
from enginegate.contract import Ability, Profile, Request, Sampling, abilities_for

Ask = Callable[[Request], str | None]
"""Sends one request, and gives the server's words if it openly refuses it."""

_TEMPERATURES = (3.0, 2.0, 1.0)
"""The probes' hottest, the OpenAI API's limit, and the one that any sampler takes."""


def without_refused(profile: Profile, vocabulary: Vocabulary, ask: Ask) -> Profile:
    """Try each setting alone, on a request that the server takes without it.

    Only a refusal counts. A setting that is accepted and then ignored stays in the probes, and fails there.
    """
    plain = Request(vocabulary.encode("One small step"), 1)
    if ask(plain):  # then no setting is to blame, and the probes will show the refusal
        return profile
    trials = _trials(plain, vocabulary)
    refused: dict[Ability, str] = {}
    for ability, request in trials.items():
        needed = abilities_for(request)
        if any(other in profile.lacks for other in needed):
            continue
        inherited = next((refused[other] for other in needed if other in refused), None)
        if words := inherited or ask(request):
            refused[ability] = words
    lacks = dict(profile.lacks) | {ability: f"the server refuses it: {words}" for ability, words in refused.items()}

    hottest = None
    if "sampling" not in lacks:
        accepted = (t for t in _TEMPERATURES if not ask(replace(plain, sampling=Sampling(temperature=t))))
        hottest = next(accepted, _TEMPERATURES[-1])

    names: list[str] = list(refused)
    if not profile.most_scores:
        names.append("log-probabilities")
    settings = len(trials) + 1
    doubt = None
    if len(names) > settings / 2:
        doubt = (
            f"the server refuses {len(names)} of {settings} settings ({', '.join(names)}), so a pass says too little"
        )
    return replace(profile, lacks=lacks, max_temperature=None if hottest == _TEMPERATURES[0] else hottest, doubt=doubt)


def _trials(plain: Request, vocabulary: Vocabulary) -> dict[Ability, Request]:
    # Probes bias only the end tokens. A server may take a bias on others and refuse these, which are often added ones.
    biased = vocabulary.end_tokens or vocabulary.encode("a")[-1:]
    return {
        "prompt scores": replace(plain, score_prompt=True),
        "sampling": replace(plain, sampling=Sampling(temperature=1.0, seed=1)),
        "top-k": replace(plain, sampling=Sampling(temperature=1.0, top_k=16)),
        "top-p": replace(plain, sampling=Sampling(temperature=1.0, top_p=0.4)),
        "penalties": replace(plain, sampling=Sampling(repetition_penalty=1.8)),
        "stop tokens": replace(plain, stop_tokens=vocabulary.encode("a")[-1:]),
        "stop strings": replace(plain, stop=("never said", "nor this")),
        "logit bias": replace(plain, logit_bias=tuple((token, 100.0) for token in biased)),
    }
