"""Parses an XML file that another program wrote, within limits, and says truly why one cannot be read."""

import contextlib
import json
import re
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from xml.parsers import expat

MAX_BYTES = 128_000_000
MAX_TAGS = 2_000_000
_MAX_PROLOG = 1 << 20
"""The bytes that are searched for a DOCTYPE. The root element must start within them."""
_DECLARATION = re.compile(r"\A\s*<\?xml\s[^>]*\?>")
_ENCODING = re.compile(rb"""\s*<\?xml\s[^>]*encoding\s*=\s*["']([\w.-]+)""")
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_FORBIDDEN_REFERENCE = re.compile(r"(?i)&#(?=(?:0*(?:[0-8]|1[124-9]|2\d|3[01])|x0*(?:[0-8bcef]|1[0-9a-f]));)")
"""The start of a reference to a control character, such as `&#27;`."""
_ENDED_EARLY = (
    expat.errors.XML_ERROR_NO_ELEMENTS,
    expat.errors.XML_ERROR_UNCLOSED_TOKEN,
    expat.errors.XML_ERROR_PARTIAL_CHAR,
    expat.errors.XML_ERROR_UNCLOSED_CDATA_SECTION,
)


class UnreadableXml(Exception):
    """A file is refused. The message completes a sentence that starts with the file's name."""


class _RootReached(Exception):
    """Stops the search for a DOCTYPE at the root element."""


def parse_xml(path: Path) -> Element:
    """The root element. Every tag is in lower case, and has no namespace."""
    data = _read_bounded(path)
    try:
        root = _parse(data)
    except (ElementTree.ParseError, expat.ExpatError, ValueError, LookupError):
        root = _parse_leniently(data)
    for element in root.iter():
        if element.tag.startswith("{") or not element.tag.islower():
            element.tag = element.tag.rpartition("}")[2].lower()
    return root


def _parse(data: bytes) -> Element:
    if data.count(b"<") > MAX_TAGS:
        raise UnreadableXml(f"has more than {MAX_TAGS:,} tags. Split it.")
    _refuse_doctype(data)
    return ElementTree.fromstring(data)


def _parse_leniently(data: bytes) -> Element:
    """Many producers copy a test's output into the file as it came, and expat knows few encodings."""
    declared = _ENCODING.match(data)
    encoding: str = json.detect_encoding(data)
    if declared and not declared[1].lower().startswith(b"utf"):
        encoding = declared[1].decode()
    try:
        text = data.decode(encoding, errors="backslashreplace")
    except (LookupError, ValueError):
        raise UnreadableXml(f"is in the encoding {encoding}, which is not known. Have it written as UTF-8.") from None
    text = _DECLARATION.sub(lambda found: "\n" * found[0].count("\n"), text)
    text = _FORBIDDEN.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
    text = _FORBIDDEN_REFERENCE.sub("&amp;#", text)
    try:
        return _parse(text.encode(errors="backslashreplace"))
    except (ElementTree.ParseError, expat.ExpatError) as error:
        if str(error).startswith(_ENDED_EARLY):
            raise UnreadableXml(f"is not a whole JUnit report: {error}. Its run may have been cut off.") from None
        raise UnreadableXml(f"is not well-formed XML: {error}. Look at that place in it.") from None


def _read_bounded(path: Path) -> bytes:
    too_large = f"is larger than {MAX_BYTES // 10**6} MB. Split it, or have its producer keep less output."
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UnreadableXml(too_large)
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)  # a pipe has no size
    except OSError as error:
        raise UnreadableXml(f"cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise UnreadableXml(too_large)
    return data


def _refuse_doctype(data: bytes) -> None:
    """Entities can be declared only in a DOCTYPE, and that only before the root. expat finds it in any encoding.

    defusedxml can refuse one too, but it parses the whole file through Python callbacks, which is slower.
    """

    def on_doctype(*_: object) -> None:
        raise UnreadableXml("has a DOCTYPE, which could declare entities. JUnit needs none: remove it.")

    def on_root(*_: object) -> None:
        raise _RootReached

    parser = expat.ParserCreate()
    parser.StartDoctypeDeclHandler = on_doctype
    parser.StartElementHandler = on_root
    is_whole_file = len(data) <= _MAX_PROLOG
    with contextlib.suppress(_RootReached):
        parser.Parse(data[:_MAX_PROLOG], is_whole_file)
        raise UnreadableXml("has no root element in its first megabyte.")
