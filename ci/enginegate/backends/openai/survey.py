"""Finds out which server this is, which of its models is meant, and what it can report."""

from typing import Any

from enginegate.backends.openai.client import Client, Refused
from enginegate.backends.openai.dialects import DIALECTS
from enginegate.backends.openai.dialects.base import MALFORMED, Dialect
from enginegate.backends.openai.turn import Turn
from enginegate.backends.openai.vocabulary import Vocabulary
from enginegate.contract import BLOCK_TOKENS, Job, Profile, Request
from enginegate.errors import InputError, SetupError, unknown
from enginegate.plan.server import Server

_TRIAL_TEXT = "One small step follows another, and the road goes on. " * 12


def identify(client: Client, server: Server, name: str, vocabulary: Vocabulary) -> Dialect:
    try:
        cards = {str(card["id"]): card for card in client.get("/v1/models")["data"]}
    except (Refused, *MALFORMED) as error:
        raise SetupError(
            client.key.hide(f"{client.url} lists no models ({error}). ")
            + "Wait until the server is ready, and check that the URL is its root, such as http://localhost:8000."
        ) from None
    card = _served(client, cards, server.served_model, name)
    by_owner = (dialect for dialect in DIALECTS.values() if dialect.owner == card.get("owned_by"))
    kind = DIALECTS.get(server.dialect) or next(by_owner, DIALECTS["generic"])
    return kind(client, card, vocabulary)


def require_model(dialect: Dialect, job: Job) -> None:
    """Names prove nothing, so only what no defect explains counts here. Other weights are for the gates to find."""
    try:
        width, theirs = dialect.hidden_size(), set(dialect.tokenize(_TRIAL_TEXT))
    except (Refused, *MALFORMED):  # the probes that send text report this
        return
    ours = set(dialect.vocabulary.encode(_TRIAL_TEXT))
    if width not in (None, job.shape.hidden):
        reason = f"its hidden size is {width}, not {job.shape.hidden}"
    elif len(ours & theirs) < len(ours) / 2:
        reason = "it has another vocabulary"
    else:
        return
    raise InputError(
        dialect.client.key.hide(f"{dialect.client.url} serves {dialect.model}, which is not {job.name}: {reason}. ")
        + "Name the model that it serves, or check the URL."
    )


def survey(dialect: Dialect, started_here: bool) -> Profile:
    """Send one short prompt twice. What a server reports depends on its release and its flags."""
    try:
        max_length = dialect.max_length()
        _trial(dialect, max_length)
        turn = _trial(dialect, max_length)
    except (Refused, *MALFORMED) as error:
        raise SetupError(
            dialect.client.key.hide(f"{dialect.client.url} gave no completion in the {dialect.name} dialect: {error!r}")
            + ". If it is another kind of server, name its dialect with --dialect, or `dialect:` in suite.yaml."
        ) from None
    lacks = dict(dialect.lacks)
    if not dialect.asks_scores:
        lacks["full scores"] = lacks["prompt scores"] = "the server refuses to report log-probabilities"
    if turn.reused is None:
        lacks["reuse counts"] = "the server does not count cached tokens"
    elif not turn.reused and not started_here:  # a suite says whether its own server should reuse blocks
        lacks["reuse counts"] = "the server reused nothing of a prompt sent twice"
    return Profile(max_length=max_length, lacks=lacks, overridden=dialect.overridden, evidence=())


def _trial(dialect: Dialect, max_length: int | None) -> Turn:
    prompt = dialect.vocabulary.encode(_TRIAL_TEXT)[: 2 * BLOCK_TOKENS + 6][: max_length and max_length - 4]
    request = Request(prompt, 1)
    try:
        return dialect.generate(prompt, request)
    except Refused as error:
        if not (dialect.asks_scores and "logprob" in str(error).lower()):
            raise
        print(f"going on without log-probabilities: {error}", flush=True)
    dialect.asks_scores = False
    return dialect.generate(prompt, request)


def _served(client: Client, cards: dict[str, Any], wanted: str | None, name: str) -> Any:
    if wanted:
        if wanted not in cards:
            raise InputError(client.key.hide(f"{client.url}: {unknown('served model', wanted, cards)}"))
        return cards[wanted]
    bases = [served for served, card in cards.items() if not card.get("parent")]  # an adapter has a parent
    named = [served for served in bases if served.rpartition("/")[2].lower() == name.lower()]
    if len(found := named or bases) != 1:
        listed = client.key.hide(", ".join(cards) or "no model")
        raise InputError(
            f"{client.url} serves {listed}. Say which is {name} with --served-model, or `served_model:` in suite.yaml."
        )
    return cards[found[0]]
