"""Makes any text safe to show, and words counts."""

import html
import re
from collections.abc import Sequence

from enginegate.plan.clipping import first_words, last_words

MAX_TEXT = 16_000
"""The characters that are kept of one message or one output."""
_NOT_CHARACTERS = "".join(chr(plane << 16 | last) for plane in range(17) for last in (0xFFFE, 0xFFFF))
"""The last two code points of each of Unicode's 17 planes."""
_NOT_XML = re.compile(f"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufdd0-\ufdef{_NOT_CHARACTERS}]")
_CUT = "\n[...]\n"


def printable(text: str, limit: int = MAX_TEXT) -> str:
    """The text, bounded, and with the characters that XML forbids spelled out."""
    text = shortened(text, limit)
    if text.replace("\n", " ").isprintable():
        return text
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    text = _NOT_XML.sub(_spelled_out, text)
    return shortened(text, limit)


def _spelled_out(character: re.Match[str]) -> str:
    return character[0].encode("unicode_escape").decode()


def shortened(text: str, limit: int) -> str:
    """Cut the middle out of a long text. The start says what was tried, and the end what went wrong."""
    if len(text) <= limit:
        return text
    return first_words(text, limit // 3) + _CUT + last_words(text, limit // 2)


def one_line(text: str, limit: int) -> str:
    return " ".join(printable(text, limit).split())


def inline(text: str, limit: int = 1000) -> str:
    """One line that Markdown shows as plain text.

    GitLab and GitHub also act on mentions, references, emoji and bare links, which a zero-width space breaks up.
    """
    text = html.escape(one_line(text, limit), quote=False)
    text = re.sub(r"([\\`*_\[\]|~$!])", r"\\\1", text)
    return re.sub(r"(@|#|:(?=//)|\bwww)(?=\S)", r"\1&#8203;", text)


def inert(text: str) -> str:
    """Make a text safe for a job's log, in which a runner obeys lines such as `::add-mask::` and `##[error]`."""
    text = re.sub(r"(?m)^([^\S\n]*):(?=:)", r"\1\\:", text)
    return text.replace("##[", "##\\[").replace("##vso[", "##vso\\[")


def first_and_more(names: Sequence[str]) -> str:
    """Such as "a", or "a and 3 more"."""
    if len(names) == 1:
        return names[0]
    return f"{names[0]} and {len(names) - 1:,} more"


def plural(count: int, noun: str) -> str:
    """The form of a regular noun that goes with this count."""
    return noun if count == 1 else f"{noun}s"
