"""Finds what a loaded LLM will not do under the user's options, by asking it for each thing once."""

from collections.abc import Callable
from dataclasses import replace

from enginegate.backends.trtllm.results import NoLogits
from enginegate.contract import Ability, Completion, Request, Sampling

Serve = Callable[[Request], Completion]

SMALLEST = Request((0,), 1)
"""Any living engine serves this at once."""
SCORED = Request((0, 0), 1, score_prompt=True)
_SETTINGS: dict[Ability, Request] = {
    "logit bias": replace(SMALLEST, logit_bias=((0, 1.0),)),
    "penalties": replace(SMALLEST, sampling=Sampling(repetition_penalty=1.5)),
}


def refusal(serve: Serve, request: Request) -> str | None:
    """Why the request was not served in full."""
    try:
        error = serve(request).error
    except NoLogits as missing:
        return str(missing)
    return f"TensorRT-LLM refuses it with these options: {error}" if error else None


def refused_settings(serve: Serve) -> dict[Ability, str]:
    """Only an open refusal counts. A setting that is accepted and then ignored is for the gates to catch."""
    reasons = {ability: refusal(serve, request) for ability, request in _SETTINGS.items()}
    return {ability: reason for ability, reason in reasons.items() if reason}
