"""One answer of a server, in terms that all dialects share, and how answers become a completion."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from enginegate.contract import TOP_LOGPROBS, Completion, Output, Prompt, Request, Scores, Tokens
from enginegate.modeling import loading


class Vocabulary:
    def __init__(self, model: Path) -> None:
        self._tokenizer = loading.load_tokenizer(model)
        self.end_tokens = loading.end_tokens(model, loading.load_config(model))
        self.end_token: int | None = self._tokenizer.eos_token_id
        self.last_token = len(self._tokenizer) - 1

    def encode(self, prompt: Prompt) -> Tokens:
        return loading.encode(self._tokenizer, prompt)

    def decode(self, tokens: Tokens) -> str:
        return loading.decode(self._tokenizer, tokens)

    def spell(self, prompt: Tokens) -> str:
        """A prompt as text, special tokens included, less what the tokenizer itself puts before any text."""
        start = self.encode("")
        if prompt[: len(start)] == start:
            prompt = prompt[len(start) :]
        return str(self._tokenizer.decode(list(prompt), clean_up_tokenization_spaces=False))

    @functools.cached_property
    def spelled_alone(self) -> dict[str, int]:
        """Each text that just one token decodes to. Alone, a SentencePiece token loses its leading space."""
        return self._spellings(())

    @functools.cached_property
    def spelled_in_text(self) -> dict[str, int]:
        """Each text that just one token adds to what came before."""
        return self._spellings(self.encode("a")[-1:])

    def _spellings(self, before: Tokens) -> dict[str, int]:
        sequences = [list(before), *([*before, token] for token in range(len(self._tokenizer)))]
        start, *texts = self._tokenizer.batch_decode(sequences, clean_up_tokenization_spaces=False)
        names = self._tokenizer.convert_ids_to_tokens(list(range(len(texts))))
        spelled = [(text.removeprefix(start), token) for token, text in enumerate(texts)]
        # SentencePiece's fallback bytes would make every single letter ambiguous.
        counts = Counter(text for text, token in spelled if not str(names[token]).startswith("<0x"))
        return {
            text: token
            for text, token in spelled
            if text and "\ufffd" not in text and counts[text] == (0 if str(names[token]).startswith("<0x") else 1)
        }


@dataclass(frozen=True)
class TokenStep:
    """The raw log-probabilities at one position."""

    token: int
    logprob: float
    likeliest: Mapping[int, float]


@dataclass(frozen=True, kw_only=True)
class Turn:
    tokens: Tokens
    text: str | None
    stopped: bool
    at_end_token: bool = False
    """The server stopped by itself, and not at a stop string or a stop token of the request."""
    steps: Sequence[TokenStep] = ()
    """They count only if every token has one."""
    prompt_steps: Sequence[TokenStep] = ()
    reused: int | None = None
    served: Request | None = None
    unreached: tuple[str, ...] = ()
    """These two are as in `Completion`."""


def complete(
    request: Request, prompt: Tokens, turns: Sequence[Turn], vocabulary: Vocabulary, most_scores: int = TOP_LOGPROBS
) -> Completion:
    """Each turn after the first went on where the one before had stopped."""
    tokens = tuple(token for turn in turns for token in turn.tokens)
    served, unreached = turns[0].served, turns[0].unreached
    if unreached and not tokens:
        return Completion(unreached=unreached)
    if served and isinstance(served.prompt, tuple):
        prompt = served.prompt
    steps = [step for turn in turns for step in turn.steps]
    scores = _scores(steps, most_scores) if len(steps) == len(tokens) else None
    stops = request.stop_tokens + (() if request.ignore_eos else vocabulary.end_tokens)
    ended = bool(tokens) and tokens[-1] in stops
    stopped = turns[-1].stopped and not (turns[-1].at_end_token and request.ignore_eos)
    # Servers differ on what to call an end token that is also the last one allowed.
    stopped = stopped or (ended and len(tokens) == request.max_tokens)

    written = tokens[:-1] if ended else tokens
    text = _until_stop(vocabulary.decode(written), request.stop)
    said = "".join(turn.text or "" for turn in turns)
    if turns[0].text is not None and _legible(said) != _legible(text):
        held_back = _until_stop(_without_unfinished_end(written, vocabulary), request.stop)
        if _legible(said) != _legible(held_back):
            text = said
    total = float(scores.logprobs[:, 0].sum()) if scores else None
    output = Output(tokens, text, "stop" if stopped else "length", scores, total)
    prompt_scores = _scores(turns[0].prompt_steps, most_scores)
    reused = turns[0].reused or 0
    return Completion(prompt, (output,), prompt_scores, reused_tokens=reused, served=served, unreached=unreached)


def _without_unfinished_end(tokens: Tokens, vocabulary: Vocabulary) -> str:
    """vLLM holds back a token until its last character is whole, so an output that ends there lacks all its text."""
    text = vocabulary.decode(tokens)
    while text.endswith("\ufffd"):
        tokens = tokens[:-1]
        text = vocabulary.decode(tokens)
    return text


def _until_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


def _legible(text: str) -> str:
    """Servers differ harmlessly over half a character, and over the space that starts a SentencePiece word."""
    return text.replace("\ufffd", "").removeprefix(" ")


def _scores(steps: Sequence[TokenStep], most: int) -> Scores | None:
    if not steps:
        return None
    width = min(most, *(len(step.likeliest) for step in steps))
    rows = [
        [(step.token, step.logprob), *sorted(step.likeliest.items(), key=lambda pair: -pair[1])[:width]]
        for step in steps
    ]
    table = np.array(rows, np.float64)
    return Scores(table[..., 0].astype(np.int64), table[..., 1])
