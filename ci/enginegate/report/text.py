"""Makes any text safe to show."""

import html
import re

MAX_TEXT = 16_000
_NOT_CHARACTERS = "".join(chr(plane << 16 | last) for plane in range(17) for last in (0xFFFE, 0xFFFF))
_NOT_XML = re.compile(f"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufdd0-\ufdef{_NOT_CHARACTERS}]")
_CUT = "\n[...]\n"


def printable(text: str, limit: int = MAX_TEXT) -> str:
    """Bounded, and with the characters that XML forbids spelled out."""
    text = shortened(text, limit)
    if text.replace("\n", " ").isprintable():
        return text
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return shortened(_NOT_XML.sub(lambda found: found[0].encode("unicode_escape").decode(), text), limit)


def shortened(text: str, limit: int) -> str:
    """The start says what was tried, and the end what went wrong."""
    return text if len(text) <= limit else text[: limit // 3] + _CUT + text[-(limit // 2) :]


def one_line(text: str, limit: int) -> str:
    return " ".join(printable(text, limit).split())


def inline(text: str, limit: int = 1000) -> str:
    """For Markdown. GitLab and GitHub also act on mentions, references, emoji and bare links."""
    escaped = re.sub(r"([\\`*_\[\]|~$!])", r"\\\1", html.escape(one_line(text, limit), quote=False))
    return re.sub(r"(@|#|:(?=//)|\bwww)(?=\S)", r"\1&#8203;", escaped)


def inert(text: str) -> str:
    """For a job's log, in which a runner obeys lines such as `::add-mask::` and `##[error]`."""
    return re.sub(r"(?m)^([^\S\n]*):(?=:)", r"\1\\:", text).replace("##[", "##\\[").replace("##vso[", "##vso\\[")
