"""trtllm-serve, which gives token ids or text but never both. Log-probabilities came with 1.3."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from enginegate.backends.openai.dialects.base import (
    Dialect,
    cached_tokens,
    extended_settings,
    is_steered,
    spelled_step,
    token_ids,
)
from enginegate.backends.openai.turn import Turn
from enginegate.backends.trtllm.line import known_gaps, survives_mixed_biases
from enginegate.contract import Ability, Profile, Request, Tokens

_MIXED_BIASES = "this release of trtllm-serve may die when one step holds requests with and without a logit bias"


class Trtllm(Dialect):
    name, owner, version_path = "trtllm-serve", "tensorrt_llm", "/version"
    lacks: ClassVar[Mapping[Ability, str]] = {
        "full scores": "trtllm-serve names the likeliest tokens by their text, which several may share",
        "prompt scores": "trtllm-serve scores a prompt only by sending all its logits",
        "stop strings": "trtllm-serve makes no text when it returns token ids",
    }

    def generate(self, prompt: Tokens, request: Request) -> Turn:
        # An unknown field is an error here, so each of these is in both lines.
        body = extended_settings(request, no_top_k=0) | {
            "model": self.model,
            "prompt": list(prompt),
            "max_tokens": request.max_tokens,
            "seed": request.sampling.seed,
            "ignore_eos": self.passes_ends(request),
            "detokenize": False,
            "include_stop_str_in_output": True,  # or a stop token is cut from the ids
        }
        scored = self.asks_scores and not is_steered(request)
        answer = self.client.post("/v1/completions", body | ({"logprobs": self.most_scores} if scored else {}))
        (choice,) = answer["choices"]
        tokens, steps = token_ids(choice["token_ids"]), []
        if scored and (reported := choice.get("logprobs")):
            rows = zip(tokens, reported["token_logprobs"], reported["top_logprobs"], strict=True)
            steps = [spelled_step(*row, self.vocabulary.spelled_alone) for row in rows]
        stopped, end = choice["finish_reason"] == "stop", self.vocabulary.end_token
        listed = set(tokens[-1:]) & {end, *self.vocabulary.end_tokens, *request.stop_tokens}
        if stopped and choice.get("stop_reason") is None and end is not None and not listed:
            tokens += (end,)  # a compiled engine leaves it out
        at_end = stopped and not self.passes_ends(request) and not set(tokens[-1:]) & set(request.stop_tokens)
        return Turn(
            tokens=tokens, text=None, stopped=stopped, at_end_token=at_end, steps=steps, reused=cached_tokens(answer)
        )

    def passes_ends(self, request: Request) -> bool:
        """Its `ignore_eos` may also drop the request's stop tokens."""
        return request.ignore_eos and not request.stop_tokens

    def spare(self) -> None:
        if not survives_mixed_biases(self._version):
            self.withheld = {"logit bias": f"{_MIXED_BIASES}, and any other client's request would do"}

    def profile(self) -> Profile:
        profile = replace(super().profile(), known_gaps=known_gaps(self._version))
        if survives_mixed_biases(self._version):
            return profile
        return replace(profile, lacks={**profile.lacks, "mixed biases": _MIXED_BIASES})

    @property
    def _version(self) -> str:
        return str(self.about.get("version", ""))
