"""Reads any producer's JUnit XML, with junitparser."""

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from xml.parsers import expat

import junitparser
import pydantic_core
from pydantic import ValidationError

from enginegate.report.clean import well_formed
from enginegate.report.redact import redact
from enginegate.report.results import RED, Facts, Outcome, Result, problem
from enginegate.report.runs import RunRecord
from enginegate.report.text import printable

MAX_BYTES = 128_000_000
MAX_TAGS = 2_000_000
MAX_DEPTH = 64
_MAX_PROLOG = 1 << 20
"""The bytes that are searched for a DOCTYPE. The root element must start within them."""
_MAX_SECONDS = 1e9

FACTS_MARK = "enginegate-facts-v1: "
"""JUnit has no portable place for a case's own data, so it travels as the last line of the case's output."""
REPEAT_MARK = "\n\nRepeat with: "
"""Comes between a message and the command that runs its case again."""
RUN_PROPERTY = "enginegate.run."
"""With a run's id after it, the name of the property that holds the run's record."""

_RESULT_TAGS: dict[str, Outcome] = {"error": "errored", "failure": "failed", "skipped": "skipped"}
"""Of those that a case has, the first here decides its outcome."""
_NOT_SUITES = {"properties", "system-out", "system-err"}


@dataclass(frozen=True)
class Report:
    """What one or several JUnit files hold. Another producer's file has no runs."""

    results: list[Result] = field(default_factory=list)
    runs: list[RunRecord] = field(default_factory=list)


class UnreadableXml(Exception):
    """A file is refused. The message completes a sentence that starts with the file's name."""


class _RootReached(Exception):
    """Stops the search for a DOCTYPE at the root element."""


def read_junit(path: Path) -> list[Result]:
    return read_report(path).results


def read_report(path: Path) -> Report:
    """Read one JUnit file. Results come from its cases, and whatever else shows that a run broke becomes an error."""
    try:
        root = _parse_xml(path)
        if root.tag not in ("testsuites", "testsuite"):
            raise UnreadableXml(
                f"is not a JUnit report: its root is <{root.tag}>. Name only JUnit files and their folders."
            )
        report = Report(_read_suite(root, path.stem, path, 0))
    except UnreadableXml as refusal:
        return Report([file_problem(path, str(refusal))])
    for entry in root.iter("property"):
        if entry.get("name", "").startswith(RUN_PROPERTY):
            try:
                report.runs.append(RunRecord.model_validate_json(entry.get("value", "")))
            except ValidationError as error:
                reason = _first_complaint(error)
                report.results.append(file_problem(path, f"has a run record that cannot be read: {reason}"))
    return report


def file_problem(path: Path, what: str) -> Result:
    """An error result about a whole file. `what` completes a sentence that starts with the file's name."""
    return problem(path.parent.name or path.stem, path.name, f"{path} {what}")


def _first_complaint(error: ValidationError) -> str:
    first = error.errors()[0]
    keys = [str(key) for key in first["loc"]]
    return ": ".join([*keys, first["msg"].removeprefix("Value error, ")])


def _parse_xml(path: Path) -> Element:
    data = _read_bounded(path)
    if data.count(b"<") > MAX_TAGS:
        raise UnreadableXml(f"has more than {MAX_TAGS:,} tags. Split it.")
    try:
        _refuse_doctype(data)
        return ElementTree.fromstring(data)
    except (ElementTree.ParseError, expat.ExpatError, ValueError, LookupError) as error:
        raise UnreadableXml(f"is not a whole JUnit report: {error}. Its run may have been cut off.") from None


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


def _read_suite(suite: Element, name: str, path: Path, depth: int) -> list[Result]:
    """Read the root, a suite or anything else that may hold cases, for a case counts at any depth."""
    if depth > MAX_DEPTH:
        raise UnreadableXml(f"nests more than {MAX_DEPTH} levels deep.")
    if suite.tag == "testsuite":
        name = suite.get("name") or name
    results = []
    suite_log = None
    for child in suite:
        if child.tag == "testcase":
            for result in _read_cases(child, name):
                if result.outcome in RED and not result.output and not result.facts:
                    if suite_log is None:
                        suite_log = printable(redact(_output(suite)))  # where Bazel puts a case's output
                    result = replace(result, output=suite_log)
                results.append(result)
        elif child.tag in ("error", "failure"):
            results.append(problem(name, "(suite)", _message(child) or "an error outside any test case"))
        elif child.tag not in _NOT_SUITES:
            results += _read_suite(child, name, path, depth + 1)
    claimed = _number(suite.get("failures", "")) + _number(suite.get("errors", ""))
    if claimed and not any(result.outcome in RED for result in results):
        results.append(problem(name, "(suite)", f"{path} claims {claimed:g} failures or errors, but lists none"))
    return results


def _read_cases(outer: Element, suite: str) -> Iterator[Result]:
    """Read a case, and any cases inside it."""
    for element in outer.iter("testcase"):
        case = junitparser.TestCase.fromelem(element)
        outcome, message = _outcome(element)
        output, facts = _split_facts(_output(element))
        if facts.get("repeat") and REPEAT_MARK in message:
            message = message.rpartition(REPEAT_MARK)[0]
        # ctest exits non-zero for these, but writes them as skips.
        if outcome == "skipped" and re.match("Unable to find executable|Fixture dependency failed", message):
            outcome = "errored"
        yield Result(
            suite=suite,
            classname=case.classname or "",
            name=case.name or "(unnamed)",
            outcome=outcome,
            seconds=_number(element.get("time", "")),  # junitparser's own `time` raises on "2,503.1"
            message=message,
            output=output,
            facts=facts,
        )


def _outcome(case: Element) -> tuple[Outcome, str]:
    for tag, outcome in _RESULT_TAGS.items():
        if entries := case.findall(tag):
            return outcome, "\n".join(map(_message, entries))
    if case.get("status") in ("notrun", "disabled") or case.get("result") == "suppressed":
        return "skipped", "disabled"
    if case.get("result") == "skipped":
        return "skipped", ""
    return "passed", ""


def _output(element: Element) -> str:
    return "\n".join(part.text for tag in ("system-out", "system-err") for part in element.findall(tag) if part.text)


def _split_facts(output: str) -> tuple[str, Facts]:
    """A case's own output, and the facts from its last line."""
    before, _, last = output.rstrip().rpartition("\n")
    if not last.startswith(FACTS_MARK):
        return output, {}
    try:
        # Unlike json, this limits nesting, and shares equal strings between cases, which halves a merge's memory.
        facts = pydantic_core.from_json(last.removeprefix(FACTS_MARK))
    except ValueError:
        return output, {}
    if not isinstance(facts, dict):
        return output, {}
    return before, well_formed(facts)


def _message(entry: Element) -> str:
    summary = entry.get("message", "")
    text = (entry.text or "").strip()
    if summary in text:
        return text
    return f"{summary}\n{text}".strip()


def _number(text: str) -> float:
    """Read a time or a count. Anything but a finite, positive number is 0."""
    # Beside a point, a comma separates thousands. Alone, it is a decimal comma.
    text = text.replace(",", "") if "." in text else text.replace(",", ".")
    try:
        value = float(text)
    except ValueError:
        return 0.0
    if math.isfinite(value) and value > 0:
        return min(value, _MAX_SECONDS)
    return 0.0
