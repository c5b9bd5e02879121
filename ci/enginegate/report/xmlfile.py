"""Parses XML that anyone may have written, within stated limits."""

import contextlib
from pathlib import Path
from xml.etree import ElementTree
from xml.parsers import expat

MAX_BYTES = 128_000_000
MAX_TAGS = 2_000_000
MAX_DEPTH = 64
_CHUNK = 1 << 20


class Refused(Exception):
    """Its text completes a sentence that starts with the file's name."""


class _RootReached(Exception):
    pass


def parse_xml(path: Path) -> ElementTree.Element:
    too_large = Refused(f"is larger than {MAX_BYTES // 10**6} MB. Split it, or have its producer keep less output.")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise too_large
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)  # a pipe has no size
    except OSError as error:
        raise Refused(f"cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise too_large
    if data.count(b"<") > MAX_TAGS:
        raise Refused(f"has more than {MAX_TAGS:,} tags. Split it.")
    try:
        _refuse_doctype(data)
        return ElementTree.fromstring(data)
    except (ElementTree.ParseError, expat.ExpatError, ValueError, LookupError) as error:
        raise Refused(f"is not a whole JUnit report: {error}. Its run may have been cut off.") from None


def _refuse_doctype(data: bytes) -> None:
    """Entities can be declared only in a DOCTYPE, and that only before the root. expat finds it in any encoding."""

    def doctype(*_: object) -> None:
        raise Refused("has a DOCTYPE, which could declare entities. JUnit needs none: remove it.")

    def root(*_: object) -> None:
        raise _RootReached

    parser = expat.ParserCreate()
    parser.StartDoctypeDeclHandler, parser.StartElementHandler = doctype, root
    with contextlib.suppress(_RootReached):
        parser.Parse(data[:_CHUNK], len(data) <= _CHUNK)
        raise Refused("has no root element in its first megabyte.")
