"""SGLang. Only its own /generate names tokens by id."""

from collections.abc import Mapping
from typing import Any, ClassVar

from enginegate.backends.openai.dialects.base import Dialect, extended_settings, is_steered, token_ids
from enginegate.backends.openai.turn import Step, Turn
from enginegate.contract import TOP_LOGPROBS, Ability, Chat, Request, Tokens

_RESERVED = 8
"""Positions at the end of the context that SGLang keeps for itself."""


class Sglang(Dialect):
    name, owner, version_path = "SGLang", "sglang", "/get_server_info"
    overridden = ("chats are sent as token ids, so the server's own chat template goes untested",)
    lacks: ClassVar[Mapping[Ability, str]] = {
        "full scores": "SGLang reports log-probabilities after the temperature and any bias",
        "penalties": "SGLang's repetition penalty leaves out the prompt",
    }

    def generate(self, prompt: Tokens, request: Request) -> Turn:
        settings = extended_settings(request, no_top_k=-1) | {
            "max_new_tokens": request.max_tokens,
            "sampling_seed": request.sampling.seed,
            "ignore_eos": self.passes_ends(request),
        }
        body = {
            "input_ids": list(prompt),
            "sampling_params": settings,
            "return_logprob": True,
            "top_logprobs_num": TOP_LOGPROBS,
            "logprob_start_len": 0 if request.score_prompt else -1,
        }
        answer = self.client.post("/generate", body)
        meta = answer["meta_info"]
        steps, finish = _steps(meta, "output", 0), meta["finish_reason"]
        raw = request.sampling.temperature in (0, 1) and not is_steered(request)
        return Turn(
            tokens=token_ids(step.token for step in steps),
            text=answer["text"],
            stopped=finish["type"] == "stop",
            at_end_token=isinstance(finish.get("matched"), int) and finish["matched"] not in request.stop_tokens,
            steps=steps if raw else (),
            prompt_steps=_steps(meta, "input", 1) if request.score_prompt else (),
            reused=meta.get("cached_tokens"),
        )

    def passes_ends(self, request: Request) -> bool:
        """Its `ignore_eos` also ignores the request's stop tokens."""
        return request.ignore_eos and not request.stop_tokens

    def tokenize(self, prompt: str | Chat) -> Tokens:
        if isinstance(prompt, Chat):
            return super().tokenize(prompt)
        settings = {"max_new_tokens": 1, "temperature": 0.0}
        body = {"text": prompt, "sampling_params": settings, "return_logprob": True, "logprob_start_len": 0}
        return token_ids(row[1] for row in self.client.post("/generate", body)["meta_info"]["input_token_logprobs"])

    def max_length(self) -> int | None:
        length = super().max_length()
        return length and length - _RESERVED


def _steps(meta: Mapping[str, Any], side: str, first: int) -> list[Step]:
    """An entry is (log-probability, id, text)."""
    rows = zip(meta[f"{side}_token_logprobs"][first:], meta[f"{side}_top_logprobs"][first:], strict=True)
    return [Step(own[1], own[0], {other[1]: other[0] for other in top}) for own, top in rows]
