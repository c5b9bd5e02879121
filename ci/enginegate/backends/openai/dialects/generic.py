"""Any other server, through only what the OpenAI completions API defines. That names a token by its text."""

from collections.abc import Mapping
from typing import ClassVar

from enginegate.backends.openai.client import RequestRefused
from enginegate.backends.openai.dialects.base import Dialect, cached_tokens, spelled_step, standard_settings
from enginegate.backends.openai.turn import Turn
from enginegate.contract import Ability, Request, Tokens
from enginegate.errors import Unsupported

_MOST_LOGPROBS = 5
_IMPOSSIBLE = -1000.0
"""A server that scores after a temperature of 0 gives every other token less than this."""
_UNDEFINED: tuple[Ability, ...] = (
    "prompt scores",
    "sampling",
    "penalties",
    "stop tokens",
    "stop strings",
    "logit bias",
)


class Generic(Dialect):
    name = owner = "generic"
    lacks: ClassVar[Mapping[Ability, str]] = {
        "full scores": "the OpenAI API names at most 5 tokens, by their text",
        **dict.fromkeys(_UNDEFINED, "unknown servers differ here"),
    }

    def generate(self, prompt: Tokens, request: Request) -> Turn:
        body = standard_settings(request) | {
            "model": self.model,
            "prompt": list(prompt),
            "max_tokens": request.max_tokens,
            "seed": request.sampling.seed,
            "logprobs": min(_MOST_LOGPROBS, self.most_scores) if self.asks_scores else 0,
        }
        answer = self.client.post("/v1/completions", body)
        (choice,) = answer["choices"]
        if "tokens" not in (reported := choice.get("logprobs") or {}):
            raise RequestRefused("the answer does not list its tokens, and text alone cannot be judged")
        spellings, ends = self.vocabulary.spelled_in_text, self.vocabulary.end_tokens
        names, stopped = list(reported["tokens"]), choice["finish_reason"] == "stop"
        if stopped and len(ends) == 1 and (not names or spellings.get(names[-1]) not in ends):
            # The end token is left out, or has no text.
            tokens = (*self._identify(names[:-1] if names[-1:] == [""] else names), *ends)
        else:
            tokens = self._identify(names)
        if stopped and not set(tokens[-1:]) & set(ends):
            raise Unsupported("the server does not say at which of the model's end tokens it stopped")
        tops = reported.get("top_logprobs") or ()
        raw = len(tops) == len(names) and all(top and len(top) > 1 and min(top.values()) > _IMPOSSIBLE for top in tops)
        rows = zip(tokens, reported["token_logprobs"], tops, strict=False) if raw else ()
        return Turn(
            tokens=tokens,
            text=choice["text"],
            stopped=stopped,
            at_end_token=stopped,
            steps=[spelled_step(*row, spellings) for row in rows],
            reused=cached_tokens(answer),
        )

    def passes_ends(self, request: Request) -> bool:
        return False

    def describe(self) -> str:
        return f"an unknown server serving {self.model}"

    def _identify(self, names: list[str]) -> Tokens:
        spellings = self.vocabulary.spelled_in_text
        if not all(name in spellings for name in names):
            raise Unsupported("the server names tokens only by their text, and generated one that this leaves unknown")
        return tuple(spellings[name] for name in names)
