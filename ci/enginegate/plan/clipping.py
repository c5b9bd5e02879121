"""Cuts a text between words. It lies in the lowest package, because every other one quotes text to people."""

import re

_MORE = "..."
_LONGEST_WORD = 80
"""A longer run of characters is cut like any data, since dropping it whole could leave nothing to read."""


def clipped(text: str, limit: int) -> str:
    """The start of a text in at most `limit` characters, which ends in dots if there was more."""
    if len(text) <= limit:
        return text
    return first_words(text, limit - len(_MORE)) + _MORE


def clipped_to_end(text: str, limit: int) -> str:
    """The end of a text in at most `limit` characters, which starts with dots if there was more."""
    if len(text) <= limit:
        return text
    return _MORE + last_words(text, limit - len(_MORE))


def first_words(text: str, limit: int) -> str:
    """As many whole words from the start as fit."""
    if len(text) <= limit:
        return text
    # The character after the limit shows whether the last word is whole.
    with_next = text[: limit + 1]
    broken_word = re.match(r"\S*", with_next[::-1])
    assert broken_word is not None
    whole = with_next[: len(with_next) - broken_word.end()].rstrip()
    if not whole or broken_word.end() > _LONGEST_WORD:
        return text[:limit]
    return whole


def last_words(text: str, limit: int) -> str:
    """As many whole words from the end as fit."""
    return first_words(text[-limit - 1 :][::-1], limit)[::-1]
