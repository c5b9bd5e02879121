"""One request while it is being decoded: picks each token and decides when to stop."""

import functools
from typing import Any, Literal

import numpy as np
import torch
import transformers

from enginegate.contract import Guide, Output, Request, Scores, Tokens
from enginegate.modeling.loading import decode
from enginegate.modeling.tensors import score


class Decoding:
    def __init__(
        self, request: Request, prompt: Tokens, tokenizer: Any, end_tokens: Tokens, matcher: Any = None
    ) -> None:
        self._matcher = matcher
        self.request, self.prompt = request, prompt
        self.tokens: list[int] = []
        self.finish_reason: Literal["stop", "length"] | None = None
        self._tokenizer = tokenizer
        self.stop_tokens = request.stop_tokens + (() if request.ignore_eos else end_tokens)
        self._scores: list[Scores] = []
        self._logits: list[torch.Tensor] = []
        # Each request draws from its own generator, so its neighbours in a batch cannot change its tokens.
        self._random = torch.Generator().manual_seed(request.sampling.seed)

    def advance(self, logits: torch.Tensor) -> None:
        logits = logits.float().cpu()
        self.tokens.append(self.choose(logits.clone()))
        self._scores.append(score(logits[None], (self.tokens[-1],)))
        if self.request.return_logits:
            self._logits.append(logits)
        if self._matcher:
            self._matcher.consume_token(self.tokens[-1])
        complete = self._matcher and self._matcher.is_stopped()
        if complete or self.tokens[-1] in self.stop_tokens or (self.request.stop and self._text()[1]):
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.request.max_tokens:
            self.finish_reason = "length"

    def choose(self, logits: torch.Tensor) -> int:
        request, sampling = self.request, self.request.sampling
        for token, bias in request.logit_bias:
            logits[token] += bias
        if request.processor:
            request.processor(self.tokens, logits)
        if self._matcher:
            allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)] > 0
            logits[torch.from_numpy(~allowed)] = -torch.inf
        steps = []
        if sampling.repetition_penalty != 1:
            steps.append(transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)))
        if sampling.temperature:
            steps.append(transformers.TemperatureLogitsWarper(float(sampling.temperature)))
            steps += [transformers.TopKLogitsWarper(sampling.top_k)] if sampling.top_k else []
            steps += [transformers.TopPLogitsWarper(sampling.top_p)] if sampling.top_p < 1 else []
        for step in steps:
            logits = step(torch.tensor([[*self.prompt, *self.tokens]]), logits[None])[0]
        if not sampling.temperature or logits.isnan().any():  # the gate reports a NaN from the scores
            return int(logits.argmax())
        return int(torch.multinomial(logits.softmax(dim=-1), 1, generator=self._random))

    @property
    def text(self) -> str:
        return self._text()[0]

    def _text(self) -> tuple[str, bool]:
        """The text so far, and whether a stop string cut it."""
        ended = bool(self.tokens) and self.tokens[-1] in self.stop_tokens
        text = decode(self._tokenizer, tuple(self.tokens[:-1] if ended else self.tokens))
        cuts = [text.index(stop) for stop in self.request.stop if stop in text]
        return text[: min(cuts, default=len(text))], bool(cuts)

    def output(self) -> Output:
        assert self.finish_reason is not None
        scores = Scores(
            np.concatenate([step.ids for step in self._scores]),
            np.concatenate([step.logprobs for step in self._scores]),
        )
        logits = torch.stack(self._logits).numpy() if self._logits else None
        total = float(scores.logprobs[:, 0].sum())
        return Output(tuple(self.tokens), self.text, self.finish_reason, scores, total, logits)


_FORMATS: dict[str, Any] = {"json": "json_schema", "schema": "json_schema", "regex": "regex", "grammar": "gbnf"}


class Guides:
    def __init__(self, tokenizer: Any, vocab: int) -> None:
        self._tokenizer, self._vocab = tokenizer, vocab

    def start(self, guide: Guide) -> Any:
        """A matcher for one request. Raises ValueError when the guide does not compile."""
        import llguidance

        text = '{"type": "object"}' if guide.kind == "json" else guide.text
        matcher = llguidance.LLMatcher(self._tokens, llguidance.grammar_from(_FORMATS[guide.kind], text), log_level=0)
        if matcher.is_error():
            raise ValueError(f"the {guide.kind} guide does not compile: {matcher.get_error()}")
        return matcher

    @functools.cached_property
    def _tokens(self) -> Any:
        import llguidance.hf

        return llguidance.hf.from_tokenizer(self._tokenizer, self._vocab)
