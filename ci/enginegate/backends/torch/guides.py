"""Guided decoding, through llguidance."""

import functools
from typing import Any

from enginegate.contract import Guide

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
