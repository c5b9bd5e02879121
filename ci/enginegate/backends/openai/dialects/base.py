"""What every dialect provides, and the parts of the OpenAI completions API that several share."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from enginegate.backends.openai.client import Client
from enginegate.backends.openai.turn import TokenStep, Turn, Vocabulary
from enginegate.contract import TOP_LOGPROBS, Ability, Chat, Count, Gap, Profile, Request, Tokens

MALFORMED = (LookupError, TypeError, ValueError, AttributeError)
"""What reading an answer of another shape raises."""
OWN_TOKENIZER_UNTESTED = (
    "texts and chats are sent as token ids, so the server's own tokenizer and chat template go untested"
)


class Dialect(ABC):
    name: ClassVar[str]
    owner: ClassVar[str]
    """How such a server fills `owned_by` in its list of models."""
    version_path: ClassVar[str | None] = None
    lacks: ClassVar[Mapping[Ability, str]] = {}
    overridden: ClassVar[tuple[str, ...]] = (OWN_TOKENIZER_UNTESTED,)
    busy_words: ClassVar[tuple[str, ...]] = ()
    """What such a server says, under an ordinary error's status, when it has no room for one more request."""

    def __init__(self, client: Client, card: Mapping[str, Any], vocabulary: Vocabulary) -> None:
        self.client, self.vocabulary, self.card = client, vocabulary, card
        self.model = str(card["id"])
        self.most_scores = TOP_LOGPROBS
        """How many likeliest tokens to ask for. The survey lowers it to what the server allows."""
        self.tokenizes = True
        """False where `tokenize` needs a route that is out of reach."""
        self.withheld: Mapping[Ability, str] = {}
        """What this server must never be sent, and why."""
        self.about: Mapping[str, Any] = {}
        client.busy_words = self.busy_words
        # A gateway may pass on only /v1.
        if self.version_path and (answer := client.fetch(self.version_path)).is_success:
            with contextlib.suppress(*MALFORMED):
                self.about = dict(answer.json())

    @property
    def asks_scores(self) -> bool:
        return self.most_scores > 0

    @abstractmethod
    def generate(self, prompt: Tokens, request: Request) -> Turn:
        """Every sampling setting is sent, so that none of the server's defaults applies."""

    def passes_ends(self, request: Request) -> bool:
        """Whether the server is told to go on past an end token."""
        return request.ignore_eos

    def tokenize(self, prompt: str | Chat) -> Tokens:
        return self.vocabulary.encode(prompt)

    def max_length(self) -> int | None:
        return int(self.card.get("max_model_len") or 0) or None

    def hidden_size(self) -> int | None:
        return None

    def spare(self) -> None:
        """The server is not ours to kill, so from now on avoid whatever is known to kill its release."""
        return

    def profile(self) -> Profile:
        """What the server's release and its own statements say of it, before any request is tried."""
        return Profile(max_length=self.max_length(), lacks=self.lacks, overridden=self.overridden, evidence=())

    def gaps_with(self, model: Path) -> Mapping[Gap, str]:
        """The known gaps that this server has only with a model like this one."""
        return {}

    def counts(self) -> Mapping[Count, int]:
        return {}

    def cache_dtype(self) -> str:
        """The type of the KV cache, if the server says."""
        return ""

    def describe(self) -> str:
        version = self.about.get("version") or self.about.get("build_info")
        return " ".join(map(str, filter(None, (self.name, version, "serving", self.model))))


def standard_settings(request: Request) -> dict[str, Any]:
    sampling = request.sampling
    return {
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "frequency_penalty": 0.0,
        "presence_penalty": 0.0,
        "stop": list(request.stop),
    } | ({"logit_bias": {str(token): bias for token, bias in request.logit_bias}} if request.logit_bias else {})


def extended_settings(request: Request, no_top_k: int) -> dict[str, Any]:
    """With the fields that vLLM added, which SGLang and trtllm-serve took over."""
    return standard_settings(request) | {
        "top_k": request.sampling.top_k or no_top_k,
        "min_p": 0.0,
        "repetition_penalty": request.sampling.repetition_penalty,
        "stop_token_ids": list(request.stop_tokens),
        "skip_special_tokens": True,
    }


def is_steered(request: Request) -> bool:
    return bool(request.logit_bias) or request.sampling.repetition_penalty != 1


def messages(chat: Chat) -> list[dict[str, str]]:
    return [{"role": role, "content": content} for role, content in chat.turns]


def token_ids(values: Any) -> Tokens:
    return tuple(map(int, values))


def cached_tokens(answer: Mapping[str, Any]) -> int | None:
    count = ((answer.get("usage") or {}).get("prompt_tokens_details") or {}).get("cached_tokens")
    return None if count is None else int(count)


def spelled_step(token: int, logprob: float, top: Mapping[str, float], spellings: Mapping[str, int]) -> TokenStep:
    """From alternatives that are named by their text, best first. They end at the first that several tokens spell."""
    likeliest: dict[int, float] = {}
    for text, value in top.items():
        if text not in spellings:
            break
        likeliest[spellings[text]] = float(value)
    # The chosen token may be listed out of turn, and is then not known to be the next likeliest.
    others = [value for other, value in likeliest.items() if other != token]
    if len(likeliest) < len(top) and logprob < min(others, default=max(top.values())):
        likeliest.pop(token, None)
    return TokenStep(token, float(logprob), likeliest)
