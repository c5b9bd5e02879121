"""waives.txt: TensorRT-LLM's line syntax, with patterns and an expiry date."""

import fnmatch
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from enginegate.errors import InputError, unknown
from enginegate.plan.clipping import clipped
from enginegate.plan.files import read_text
from enginegate.plan.machine import Machine
from enginegate.plan.schema import supported_version
from enginegate.plan.settings import DTYPE_ALIASES
from enginegate.run.waivers.expiry import expiry_within, read_date

FILE_NAME = "waives.txt"
MAX_BYTES = 2**20
MAX_LINE = 2000
MARKERS = ("SKIP", "XFAIL", "UNSTABLE", "TIMEOUT")
_MISTAKES_SHOWN = 10
_CHARACTERS_SHOWN = 60
"""How much of an unreadable text a message quotes."""
_FORM = "Write: [full:PLATFORM/]ID [MARKER] [(reason)] [UNTIL YYYY-MM-DD]"

# These patterns see a line after each run of white space in it has become one space.
_VERSION = re.compile(r"(?:# ?)?version ?[:=] ?(\d{1,9})(?: #.*)?", re.I)
_PLATFORM = re.compile(r"full: ?([^/ ]+)/", re.I)
_ANY_MARKER = "|".join(MARKERS)
# An id holds spaces inside its brackets, or anywhere if a marker in capitals shows where it ends.
_MARKED_ID = re.compile(rf"[^#]+?(?= (?:{_ANY_MARKER})\b)")
_PLAIN_ID = re.compile(r"(?:\[[^\[\]#]*\]|[^ #])+")
_UNTIL = r"\b(?:until|expires)[ :=]+"
_TAIL = re.compile(
    rf" ?(?!{_UNTIL})(?P<marker>[a-z]+\b)? ?(?:\((?P<reason>.*?)\))? ?(?:{_UNTIL}(?P<until>[^#]+?))? ?(?:#.*)?"
    rf"| {_UNTIL}(?P<only_until>[^#]+?) ?(?:#.*)?",
    re.I,
)
"""What follows the id: a marker, a reason, a date and a comment, each optional; or else the date at once."""
_DTYPE_ALIAS = re.compile(rf"\b({'|'.join(DTYPE_ALIASES)})\b")


@dataclass(frozen=True, kw_only=True)
class Waiver:
    """One line of waives.txt: the checks that it matches, and what is to happen to them."""

    line: int
    pattern: str
    marker: str = "XFAIL"
    reason: str = ""
    platform: str = ""
    until: date | None = None
    """The last day on which it holds."""
    seconds: float | None = None
    """For TIMEOUT, which waives nothing."""

    def __str__(self) -> str:
        text = f"{FILE_NAME}:{self.line}: {self.marker}"
        if self.reason:
            text += f" ({self.reason})"
        if self.until:
            text += f" until {self.until}"
        return text

    def expired(self, today: date) -> bool:
        return self.until is not None and today > self.until

    def holds_on(self, backend: str, machine: Machine) -> bool:
        """Whether the waiver's platform is this one.

        A platform is some words of the backend's name, a GPU's name and its `sm90`, or else `cpu`.
        """
        devices = [f"{gpu.name} sm{gpu.sm}" for gpu in machine.gpus] or ["cpu"]
        return any(_words(self.platform) <= _words(f"{backend} {device}") for device in devices)


class WaiverIndex:
    """Finds the waivers that match any of some names. Brackets are literal; only `*` and `?` are special."""

    def __init__(self, waivers: Iterable[Waiver]) -> None:
        self._literal: dict[str, list[Waiver]] = {}
        self._wild: list[tuple[re.Pattern[str], Waiver]] = []
        for waiver in waivers:
            pattern = folded(waiver.pattern)
            if "*" in pattern or "?" in pattern:
                escaped = pattern.replace("[", "[[]")
                self._wild.append((re.compile(fnmatch.translate(escaped)), waiver))
            else:
                self._literal.setdefault(pattern, []).append(waiver)

    def matching(self, names: Iterable[str]) -> list[Waiver]:
        """The waivers that match one of the names, in the file's order."""
        spellings = set(map(folded, names))
        found = [waiver for name in spellings for waiver in self._literal.get(name, ())]
        found += [waiver for pattern, waiver in self._wild if any(map(pattern.match, spellings))]
        return sorted(found, key=lambda waiver: waiver.line)


def names_of(suite: str, file: str, test: str, case: str | None) -> list[str]:
    """All that a waiver may call a check: its case, its suite, its file, and its test with or without parameters."""
    function = test.partition("[")[0]
    tests = {test, function}
    if case:
        tests.add(f"{function}[{case}]")
    return [case or suite, suite, f"{suite}/{file}", *tests, *(f"{suite}/{file}::{name}" for name in tests)]


def read_waivers(path: Path) -> Sequence[Waiver]:
    """The file's waivers. Its mistakes are reported together, in one InputError."""
    waivers = []
    mistakes = []
    for number, line in enumerate(read_text(path, MAX_BYTES).split("\n"), start=1):
        text = " ".join(line.split())
        version = _VERSION.fullmatch(text)
        try:
            if version:
                supported_version(int(version[1]))
            elif text and not text.startswith("#"):
                waivers.append(_parse_line(number, text))
        except ValueError as error:
            mistakes.append(f"{path}:{number}: {error}")
            if version or len(mistakes) == _MISTAKES_SHOWN:
                break
    if mistakes:
        raise InputError("\n".join(mistakes))
    return waivers


def _parse_line(number: int, text: str) -> Waiver:
    if len(text) > MAX_LINE:
        raise ValueError(f"the line is past the limit of {MAX_LINE} characters.")
    first_word = text.partition(" ")[0]
    if text.startswith(("%", "<%")) or "${" in first_word:
        raise ValueError("Mako templates are not rendered. Use full:PLATFORM/ or a pattern with *.")
    platform, text = _split_platform(text)
    pattern = _leading_id(text)
    tail = _TAIL.fullmatch(text, len(pattern))
    if not tail:
        unread = clipped(text[len(pattern) :].strip(), _CHARACTERS_SHOWN)
        raise ValueError(f"cannot read '{unread}'. A reason needs parentheses. {_FORM}")
    marker = (tail["marker"] or "XFAIL").upper()
    if marker not in MARKERS:
        raise ValueError(unknown("marker", marker, map(str.lower, MARKERS)))
    reason = (tail["reason"] or "").strip()
    written = tail["until"] or tail["only_until"]
    # Inside the reason, an expiry leaves the line valid for TensorRT-LLM's own parser.
    until = read_date(written) if written else expiry_within(text[len(pattern) :])
    return Waiver(
        line=number,
        pattern=pattern,
        marker=marker,
        reason=reason,
        platform=platform,
        until=until,
        seconds=_minutes(reason) * 60 if marker == "TIMEOUT" else None,
    )


def _split_platform(text: str) -> tuple[str, str]:
    """The platform of a leading `full:PLATFORM/`, or "", and the rest of the line."""
    found = _PLATFORM.match(text)
    if text.lower().startswith("full:") and not (found and _words(found[1])):
        raise ValueError(f"expected a platform and a slash after 'full:'. {_FORM}")
    if not found:
        return "", text
    return found[1], text[found.end() :]


def _leading_id(text: str) -> str:
    found = _PLAIN_ID.match(text)
    if found and not _TAIL.fullmatch(text, found.end()):
        found = _MARKED_ID.match(text) or found
    if not found or found[0].upper() in MARKERS:
        raise ValueError(f"the line names no check. {_FORM}")
    if re.search(rf"[;,|]({_ANY_MARKER})\b", found[0], re.I):
        raise ValueError(f"put a space, and nothing else, before the marker. {_FORM}")
    return found[0]


def _minutes(text: str) -> float:
    if not re.fullmatch(r"\d{1,4}(\.\d+)?", text) or not float(text):
        raise ValueError("TIMEOUT takes its minutes in parentheses, as in TIMEOUT (90).")
    return float(text)


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", text.lower()))


def folded(name: str) -> str:
    """A name in lower case and with each dtype's full name, so that `FP16` matches `float16`."""
    return _DTYPE_ALIAS.sub(lambda found: DTYPE_ALIASES[found[1]], name.lower())
