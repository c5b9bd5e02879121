"""Reads any producer's JUnit XML, with junitparser."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from xml.etree.ElementTree import Element

import junitparser
import pydantic_core
from pydantic import ValidationError

from enginegate.report.clean import well_formed
from enginegate.report.redact import redact
from enginegate.report.results import RED, Facts, Outcome, Result, problem
from enginegate.report.runs import RunRecord
from enginegate.report.text import printable
from enginegate.report.xml_file import UnreadableXml, parse_xml

MAX_DEPTH = 64
_MAX_SECONDS = 1e9

FACTS_MARK = "enginegate-facts-v1: "
"""JUnit has no portable place for a case's own data, so it travels as the last line of the case's output."""
REPEAT_MARK = "\n\nRepeat with: "
"""Comes between a message and the command that runs its case again."""
RUN_PROPERTY = "enginegate.run."
"""With a run's id after it, the name of the property that holds the run's record."""

_WORST_FIRST: tuple[Outcome, ...] = ("errored", "failed", "skipped", "passed")
_WORDS: dict[Outcome, str] = {
    "errored": "error errors errored broken crash crashed timeout timedout aborted cancelled canceled interrupted",
    "failed": "failure failures fail failed failing false ko nok notok",
    "skipped": "skipped skip notrun notexecuted disabled suppressed ignored pending untested todo xfail xfailed",
    "passed": "passed pass passing success successful succeeded ok true run ran executed completed done finished flaky",
}
"""What producers call each outcome, in lower case and without spaces or punctuation."""
_OUTCOME_OF = {word: outcome for outcome, words in _WORDS.items() for word in words.split()}
_STATUS_NAMES = ("status", "result", "outcome", "state", "verdict", "success", "passed")
"""The attributes, or elements, in which producers put such a word."""
_RED_COUNTS = ("failures", "errors", "failed", "errored", "failure", "error", "fails", "broken", "aborted")
"""The attributes that count what went wrong."""
_DENIALS = ("0", "false", "no", "none", "null")
_HAS_RUN = ("executed", "run", "ran")
_HAS_PASSED = ("success", "successful", "passed", "pass", "ok")
_NOT_SUITES = {"properties", "system-out", "system-err"}


@dataclass(frozen=True)
class Report:
    """What one or several JUnit files hold. Another producer's file has no runs."""

    results: list[Result] = field(default_factory=list)
    runs: list[RunRecord] = field(default_factory=list)


def read_junit(path: Path) -> list[Result]:
    return read_report(path).results


def read_report(path: Path) -> Report:
    """Read one JUnit file. Results come from its cases, and whatever else shows that a run broke becomes an error."""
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
        elif _OUTCOME_OF.get(child.tag) in RED and child.find(".//testcase") is None and _says_something(child):
            results.append(problem(name, "(suite)", _message(child) or "an error outside any test case"))
        elif child.tag not in _NOT_SUITES:
            results += _read_suite(child, name, path, depth + 1)
    if not any(result.outcome in RED for result in results):
        if claimed := _red_count(suite):
            results.append(problem(name, "(suite)", f"{path} claims {claimed:g} failures or errors, but lists none"))
        elif red := [said for said, word in _statuses(suite) if _OUTCOME_OF.get(word) in RED]:
            results.append(problem(name, "(suite)", f"{path} has a suite with {red[0]}, but lists no failure"))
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
    """The worst that a case says of itself. Its elements come before its attributes, since they have the reasons."""
    by_element = _outcome_by_element(case)
    if by_element[0] in RED:
        return by_element
    claims = [by_element]
    for said, word in _statuses(case):
        outcome = _OUTCOME_OF.get(word)
        if outcome is None:
            claims.append(("errored", f"it has {said}, and enginegate does not know whether that is a pass"))
        elif outcome == "skipped":
            claims.append((outcome, "disabled" if word in ("notrun", "disabled", "suppressed") else ""))
        else:
            claims.append((outcome, f"it has {said}, and gives no reason"))
    if count := _red_count(case):
        claims.append(("failed", f"it claims {count:g} failures or errors, and gives no reason"))
    claims += _flags(case)
    return min(claims, key=lambda claim: _WORST_FIRST.index(claim[0]))


def _flags(case: Element) -> Iterator[tuple[Outcome, str]]:
    """What attributes say that are named for an outcome, such as `failure="boom"`, `passed="0"` or `skipped="true"`."""
    for name, value in case.items():
        outcome = _OUTCOME_OF.get(name.lower())
        is_denied = value.strip().lower() in _DENIALS
        said = f'it has {name}="{value.strip()}"'
        if not outcome or not value.strip():
            continue
        if outcome != "passed" and not is_denied:
            yield outcome, said
        elif is_denied and name.lower() in _HAS_RUN:
            yield "skipped", said
        elif is_denied and name.lower() in _HAS_PASSED:
            yield "failed", said


def _outcome_by_element(case: Element) -> tuple[Outcome, str]:
    entries: dict[Outcome, list[Element]] = {}
    for child in case:
        if child.tag in _OUTCOME_OF and _says_something(child):
            entries.setdefault(_OUTCOME_OF[child.tag], []).append(child)
    for outcome in _WORST_FIRST[:-1]:
        if outcome in entries:
            return outcome, "\n".join(map(_message, entries[outcome]))
    # Surefire writes these only for a test whose every try went wrong.
    if reruns := case.findall("rerunfailure") + case.findall("rerunerror"):
        return "failed", _message(reruns[0])
    return "passed", ""


def _says_something(entry: Element) -> bool:
    """An empty `<errors/>` is a list of none, and `<failed>0</failed>` a count. JUnit's own elements always count."""
    if entry.tag in ("error", "failure", "skipped"):
        return True
    text = (entry.text or "").strip().lower()
    is_empty_list = entry.tag in ("errors", "failures") and not text and not len(entry)
    return not is_empty_list and text not in ("0", "false")


def _statuses(element: Element) -> Iterator[tuple[str, str]]:
    """Each status that a case or a suite states: as it is written, and as a word of `_WORDS` would be."""
    stated = list(element.items())
    for child in element:
        if child.tag in _STATUS_NAMES:
            in_attributes = [value for name, value in child.items() if name.lower() in ("value", *_STATUS_NAMES)]
            stated += [(child.tag, value) for value in in_attributes or [child.text or ""]]
    for name, value in stated:
        is_count = name.lower() in ("success", "passed") and value.isdigit()
        if name.lower() in _STATUS_NAMES and value.strip() and not is_count:
            yield f'{name}="{value.strip()}"', re.sub(r"[\W_]", "", value.lower())


def _red_count(element: Element) -> float:
    counts = [value for name, value in element.items() if name.lower() in _RED_COUNTS]
    return sum(1 if value.lower() == "true" else _number(value) for value in counts)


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
