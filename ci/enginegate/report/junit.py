"""Reads any producer's JUnit XML with junitparser, and writes ours with junit-xml."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import junit_xml
import junitparser

from enginegate.report.model import Outcome, Result, by_suite, problem, ran_on

# JUnit has no portable place for a case's own data, so it travels as the last line of the case's output.
FACTS_MARK = "enginegate-facts-v1: "
REPEAT_MARK = "\n\nRepeat with: "
MAX_TEXT = 16_000
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufdd0-\ufdef\ufffe\uffff]")
_RESULT_TAGS: tuple[tuple[Any, Outcome], ...] = (
    (junitparser.Error, "errored"),
    (junitparser.Failure, "failed"),
    (junitparser.Skipped, "skipped"),
)


def read_junit(path: Path) -> list[Result]:
    """Count from the cases. What else shows that a run broke becomes an error."""
    try:
        root = junitparser.JUnitXml.fromfile(str(path))
    except Exception as error:  # ElementTree, lxml and junitparser each raise their own
        return [problem(path.parent.name or path.stem, path.name, f"{path} is not a whole JUnit report: {error}")]
    results = [result for suite in root for result in _read_suite(suite, path)]
    return results + _errors_outside_cases(root, path.stem)


def _read_suite(suite: Any, path: Path) -> Iterator[Result]:
    name = suite.name or path.stem
    results = [_read_case(case, name) for case in suite.iterchildren(junitparser.TestCase)]
    results += [result for child in suite.testsuites() for result in _read_suite(child, path)]
    results += _errors_outside_cases(suite, name)
    claimed = sum(_number(_attribute(suite, key)) for key in ("failures", "errors"))
    if claimed and not any(result.outcome in ("failed", "errored") for result in results):
        results.append(problem(name, "(suite)", f"{path} claims {claimed:g} failures or errors, but lists none"))
    yield from results


def _errors_outside_cases(parent: Any, name: str) -> list[Result]:
    found = [*parent.iterchildren(junitparser.Error), *parent.iterchildren(junitparser.Failure)]
    return [problem(name, "(suite)", _message(entry) or "an error outside any test case") for entry in found]


def _read_case(case: Any, suite: str) -> Result:
    outcome: Outcome = "passed"
    message = ""
    for tag, meaning in _RESULT_TAGS:
        if entries := list(case.iterchildren(tag)):
            outcome, message = meaning, "\n".join(map(_message, entries))
            break
    else:
        if _attribute(case, "status") in ("notrun", "disabled") or _attribute(case, "result") in (
            "suppressed",
            "skipped",
        ):
            outcome = "skipped"
    # ctest exits non-zero for these, but writes them as skips.
    if outcome == "skipped" and re.match("Unable to find executable|Fixture dependency failed", message):
        outcome = "errored"
    output, facts = _split_facts("\n".join(filter(None, (case.system_out, case.system_err))))
    return Result(
        suite=suite,
        classname=case.classname or "",
        name=case.name or "(unnamed)",
        outcome=outcome,
        seconds=_number(_attribute(case, "time")),
        message=message.rpartition(REPEAT_MARK)[0] if facts and REPEAT_MARK in message else message,
        output=output,
        facts=facts,
    )


def _split_facts(output: str) -> tuple[str, dict[str, Any]]:
    before, mark, after = output.rpartition(FACTS_MARK)
    try:
        facts = json.loads(after) if mark else None
    except ValueError:
        facts = None
    return (before.removesuffix("\n"), facts) if isinstance(facts, dict) else (output, {})


def _message(entry: Any) -> str:
    summary, text = entry.message or "", (entry.text or "").strip()
    return text if summary in text else f"{summary}\n{text}".strip()


def _attribute(element: Any, name: str) -> str:
    # junitparser's typed attributes raise on "2,503.1", and it has none for `status`.
    return str(element._elem.get(name, ""))


def _number(text: str) -> float:
    try:
        value = float(text.replace(",", "" if "." in text else "."))
    except ValueError:
        return 0.0
    return value if math.isfinite(value) and value > 0 else 0.0


def junit_text(results: Sequence[Result]) -> str:
    suites = [
        junit_xml.TestSuite(
            printable(name),
            [_write_case(result) for result in members],
            properties={"ran_on": printable(ran_on(members))} if ran_on(members) else None,
        )
        for name, members in by_suite(results).items()
    ]
    return str(junit_xml.to_xml_report_string(suites, prettyprint=False, encoding="utf-8"))


def _write_case(result: Result) -> Any:
    lines = [printable(result.output), FACTS_MARK + json.dumps(result.facts) if result.facts else ""]
    output = "\n".join(filter(None, lines))
    case = junit_xml.TestCase(printable(result.name), printable(result.classname), result.seconds, output)
    if result.outcome != "passed":
        # GitLab shows the element's text and ignores its message.
        text = printable(result.message).strip() or result.outcome
        repeat = REPEAT_MARK + printable(result.facts["repeat"]) if result.facts.get("repeat") else ""
        add = {
            "failed": case.add_failure_info,
            "errored": case.add_error_info,
            "skipped": case.add_skipped_info,
        }
        add[result.outcome](text.splitlines()[0][:200], text + repeat)
    return case


def printable(text: str) -> str:
    """Bounded, and with the characters that XML forbids spelled out."""
    if len(text) > MAX_TEXT:
        text = f"{text[: MAX_TEXT // 3]}\n[...]\n{text[-MAX_TEXT // 2 :]}"
    return _NOT_XML.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
