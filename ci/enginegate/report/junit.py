"""Reads any producer's JUnit XML, with junitparser."""

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from xml.parsers import expat

import junitparser
import pydantic_core
from pydantic import ValidationError

from enginegate.report.clean import well_formed
from enginegate.report.redact import redact
from enginegate.report.results import RED, Outcome, Result, problem
from enginegate.report.runs import RunRecord
from enginegate.report.text import printable

MAX_BYTES = 128_000_000
MAX_TAGS = 2_000_000
MAX_DEPTH = 64
_CHUNK = 1 << 20


class UnreadableXml(Exception):
    """Its text completes a sentence that starts with the file's name."""


class _RootReached(Exception):
    pass


def parse_xml(path: Path) -> ElementTree.Element:
    too_large = UnreadableXml(
        f"is larger than {MAX_BYTES // 10**6} MB. Split it, or have its producer keep less output."
    )
    try:
        if path.stat().st_size > MAX_BYTES:
            raise too_large
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)  # a pipe has no size
    except OSError as error:
        raise UnreadableXml(f"cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise too_large
    if data.count(b"<") > MAX_TAGS:
        raise UnreadableXml(f"has more than {MAX_TAGS:,} tags. Split it.")
    try:
        _refuse_doctype(data)
        return ElementTree.fromstring(data)
    except (ElementTree.ParseError, expat.ExpatError, ValueError, LookupError) as error:
        raise UnreadableXml(f"is not a whole JUnit report: {error}. Its run may have been cut off.") from None


def _refuse_doctype(data: bytes) -> None:
    """Entities can be declared only in a DOCTYPE, and that only before the root. expat finds it in any encoding."""

    def doctype(*_: object) -> None:
        raise UnreadableXml("has a DOCTYPE, which could declare entities. JUnit needs none: remove it.")

    def root(*_: object) -> None:
        raise _RootReached

    parser = expat.ParserCreate()
    parser.StartDoctypeDeclHandler, parser.StartElementHandler = doctype, root
    with contextlib.suppress(_RootReached):
        parser.Parse(data[:_CHUNK], len(data) <= _CHUNK)
        raise UnreadableXml("has no root element in its first megabyte.")


# JUnit has no portable place for a case's own data, so it travels as the last line of the case's output.
FACTS_MARK = "enginegate-facts-v1: "
REPEAT_MARK = "\n\nRepeat with: "
RUN_PROPERTY = "enginegate.run."
_RESULT_TAGS: dict[str, Outcome] = {"error": "errored", "failure": "failed", "skipped": "skipped"}
_NOT_SUITES = {"properties", "system-out", "system-err"}
_MAX_SECONDS = 1e9


@dataclass(frozen=True)
class Report:
    results: list[Result] = field(default_factory=list)
    runs: list[RunRecord] = field(default_factory=list)


def read_junit(path: Path) -> list[Result]:
    return read_report(path).results


def read_report(path: Path) -> Report:
    """Count from the cases. What else shows that a run broke becomes an error."""
    try:
        root = parse_xml(path)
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
                first = error.errors()[0]
                reason = ": ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ")])
                report.results.append(file_problem(path, f"has a run record that cannot be read: {reason}"))
    return report


def file_problem(path: Path, what: str) -> Result:
    return problem(path.parent.name or path.stem, path.name, f"{path} {what}")


def _read_suite(suite: Element, name: str, path: Path, depth: int) -> list[Result]:
    """The root, a suite or anything else that may hold cases, for a case counts at any depth."""
    if depth > MAX_DEPTH:
        raise UnreadableXml(f"nests more than {MAX_DEPTH} levels deep.")
    name = suite.get("name") or name if suite.tag == "testsuite" else name
    results, log = [], None
    for child in suite:
        if child.tag == "testcase":
            for result in _read_cases(child, name):
                if result.outcome in RED and not result.output and not result.facts:
                    log = printable(redact(_output(suite))) if log is None else log  # where Bazel puts it
                    result = replace(result, output=log)
                results.append(result)
        elif child.tag in ("error", "failure"):
            results.append(problem(name, "(suite)", _message(child) or "an error outside any test case"))
        elif child.tag not in _NOT_SUITES:
            results += _read_suite(child, name, path, depth + 1)
    claimed = sum(_number(suite.get(key, "")) for key in ("failures", "errors"))
    if claimed and not any(result.outcome in RED for result in results):
        results.append(problem(name, "(suite)", f"{path} claims {claimed:g} failures or errors, but lists none"))
    return results


def _read_cases(outer: Element, suite: str) -> Iterator[Result]:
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
    return "skipped" if case.get("result") == "skipped" else "passed", ""


def _output(element: Element) -> str:
    return "\n".join(part.text for tag in ("system-out", "system-err") for part in element.findall(tag) if part.text)


def _split_facts(output: str) -> tuple[str, dict[str, Any]]:
    before, _, last = output.rstrip().rpartition("\n")
    if not last.startswith(FACTS_MARK):
        return output, {}
    try:
        # Unlike json, this limits nesting, and shares equal strings between cases, which halves a merge's memory.
        facts = pydantic_core.from_json(last.removeprefix(FACTS_MARK))
    except ValueError:
        return output, {}
    return (before, well_formed(facts)) if isinstance(facts, dict) else (output, {})


def _message(entry: Element) -> str:
    summary, text = entry.get("message", ""), (entry.text or "").strip()
    return text if summary in text else f"{summary}\n{text}".strip()


def _number(text: str) -> float:
    try:
        value = float(text.replace(",", "" if "." in text else "."))
    except ValueError:
        return 0.0
    return min(value, _MAX_SECONDS) if math.isfinite(value) and value > 0 else 0.0
