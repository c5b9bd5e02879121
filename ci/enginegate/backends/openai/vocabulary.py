"""The model's own tokenizer, for what a server leaves unsaid."""

import functools
from collections import Counter
from pathlib import Path

from enginegate.contract import Prompt, Tokens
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
