"""waives.txt: TensorRT-LLM's line syntax, with patterns and an expiry date."""

import fnmatch
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from enginegate.errors import InputError, unknown
from enginegate.plan.files import read_text
from enginegate.plan.machine import Machine
from enginegate.plan.schema import supported_version
from enginegate.plan.settings import DTYPE_ALIASES

FILE_NAME = "waives.txt"
MAX_BYTES = 2**20
MAX_LINE = 2000
MARKERS = ("SKIP", "XFAIL", "UNSTABLE", "TIMEOUT")
_FORM = "Write: [full:PLATFORM/]ID [MARKER] [(reason)] [UNTIL YYYY-MM-DD]"
_VERSION = re.compile(r"(?:# ?)?version ?[:=] ?(\d{1,9})(?: #.*)?", re.I)
_PLATFORM = re.compile(r"full: ?([^/ ]+)/", re.I)
# An id holds spaces inside its brackets, or anywhere if a marker in capitals shows where it ends.
_MARKED_ID = re.compile(rf"[^#]+?(?= (?:{'|'.join(MARKERS)})\b)")
_PLAIN_ID = re.compile(r"(?:\[[^\[\]#]*\]|[^ #])+")
_UNTIL = r"\b(?:until|expires)[ :=]+"
_TAIL = re.compile(
    rf" ?(?!{_UNTIL})(?P<marker>[a-z]+\b)? ?(?:\((?P<reason>.*?)\))? ?(?:{_UNTIL}(?P<until>[^#]+?))? ?(?:#.*)?"
    rf"| {_UNTIL}(?P<only_until>[^#]+?) ?(?:#.*)?",
    re.I,
)
_ALIAS = re.compile(rf"\b({'|'.join(DTYPE_ALIASES)})\b")


@dataclass(frozen=True, kw_only=True)
class Waiver:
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
        parts = (self.marker, self.reason and f"({self.reason})", f"until {self.until}" if self.until else "")
        return f"{FILE_NAME}:{self.line}: {' '.join(filter(None, parts))}"

    def expired(self, today: date) -> bool:
        return self.until is not None and today > self.until

    def holds_on(self, backend: str, machine: Machine) -> bool:
        """A platform is some words of the backend's name, a GPU's name and its `sm90`, or else `cpu`."""
        devices = [f"{gpu.name} sm{gpu.sm}" for gpu in machine.gpus] or ["cpu"]
        return any(_words(self.platform) <= _words(f"{backend} {device}") for device in devices)


class WaiverIndex:
    """Finds the waivers that match any of some names. Brackets are literal; only `*` and `?` are special."""

    def __init__(self, waivers: Iterable[Waiver]) -> None:
        self._literal: dict[str, list[Waiver]] = {}
        self._wild: list[tuple[re.Pattern[str], Waiver]] = []
        for waiver in waivers:
            pattern = _folded(waiver.pattern)
            if set(pattern) & set("*?"):
                self._wild.append((re.compile(fnmatch.translate(pattern.replace("[", "[[]"))), waiver))
            else:
                self._literal.setdefault(pattern, []).append(waiver)

    def matching(self, names: Iterable[str]) -> list[Waiver]:
        """In the file's order."""
        folded = set(map(_folded, names))
        found = [waiver for name in folded for waiver in self._literal.get(name, ())]
        found += [waiver for pattern, waiver in self._wild if any(map(pattern.match, folded))]
        return sorted(found, key=lambda waiver: waiver.line)


def names_of(suite: str, file: str, test: str, case: str | None) -> list[str]:
    """All that a waiver may call a check: its case, its suite, its file, and its test with or without parameters."""
    function = test.partition("[")[0]
    tests = {test, function, f"{function}[{case}]" if case else test}
    return [case or suite, suite, f"{suite}/{file}", *tests, *(f"{suite}/{file}::{name}" for name in tests)]


def read_waivers(path: Path) -> Sequence[Waiver]:
    waivers, mistakes = [], []
    for number, line in enumerate(read_text(path, MAX_BYTES).split("\n"), start=1):
        text = " ".join(line.split())
        try:
            if version := _VERSION.fullmatch(text):
                supported_version(int(version[1]))
            elif text and not text.startswith("#"):
                waivers.append(_parse(number, text))
        except ValueError as error:
            mistakes.append(f"{path}:{number}: {error}")
            if version or len(mistakes) == 10:
                break
    if mistakes:
        raise InputError("\n".join(mistakes))
    return waivers


def _parse(number: int, text: str) -> Waiver:
    if len(text) > MAX_LINE:
        raise ValueError(f"the line is past the limit of {MAX_LINE} characters.")
    if text.startswith(("%", "<%")) or "${" in text.partition(" ")[0]:
        raise ValueError("Mako templates are not rendered. Use full:PLATFORM/ or a pattern with *.")
    platform = _PLATFORM.match(text)
    if text.lower().startswith("full:") and not (platform and _words(platform[1])):
        raise ValueError(f"expected a platform and a slash after 'full:'. {_FORM}")
    text = text[platform.end() :] if platform else text
    if (found := _PLAIN_ID.match(text)) and not _TAIL.fullmatch(text, found.end()):
        found = _MARKED_ID.match(text) or found
    if not found or found[0].upper() in MARKERS:
        raise ValueError(f"the line names no check. {_FORM}")
    if re.search(rf"[;,|]({'|'.join(MARKERS)})\b", found[0], re.I):
        raise ValueError(f"put a space, and nothing else, before the marker. {_FORM}")
    if not (tail := _TAIL.fullmatch(text, found.end())):
        raise ValueError(f"cannot read '{text[found.end() :].strip()[:60]}'. A reason needs parentheses. {_FORM}")
    marker, reason = (tail["marker"] or "XFAIL").upper(), (tail["reason"] or "").strip()
    if marker not in MARKERS:
        raise ValueError(unknown("marker", marker, map(str.lower, MARKERS)))
    # Inside the reason, a date leaves the line valid for TensorRT-LLM's own parser.
    within = re.search(rf"{_UNTIL}(\d+[-/.]\d+[-/.]\d+)", reason, re.I)
    until = tail["until"] or tail["only_until"] or (within and within[1])
    return Waiver(
        line=number,
        pattern=found[0],
        marker=marker,
        reason=reason,
        platform=platform[1] if platform else "",
        until=_date(until) if until else None,
        seconds=_minutes(reason) * 60 if marker == "TIMEOUT" else None,
    )


def _date(text: str) -> date:
    found = re.fullmatch(r"\(?(\d{4})[-/.](\d\d?)[-/.](\d\d?)\)?", text)
    try:
        return date(*map(int, found.groups() if found else (0, 0, 0)))
    except ValueError:
        raise ValueError(f"'{text[:60]}' is not a date as YYYY-MM-DD, such as 2027-03-31. {_FORM}") from None


def _minutes(text: str) -> float:
    if not re.fullmatch(r"\d{1,4}(\.\d+)?", text) or not float(text):
        raise ValueError("TIMEOUT takes its minutes in parentheses, as in TIMEOUT (90).")
    return float(text)


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", text.lower()))


def _folded(name: str) -> str:
    return _ALIAS.sub(lambda found: DTYPE_ALIASES[found[1]], name.lower())
