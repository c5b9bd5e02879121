"""Writes junit.xml, with junit-xml, small enough for GitLab to read."""

import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree
from xml.parsers import expat

import junit_xml

from enginegate.report.clean import as_json
from enginegate.report.junit import FACTS_MARK, REPEAT_MARK, RUN_PROPERTY
from enginegate.report.results import RED, Result, by_suite, ran_on
from enginegate.report.runs import RunRecord
from enginegate.report.text import MAX_TEXT, one_line, printable, shortened

MAX_BYTES = 29_000_000
MAX_ELEMENTS = 250_000
"""GitLab drops a whole file of 30 MB, and has failed on more elements than this."""
_SAMPLE = 1000
_PLACE = ("run", "backend", "device", "emulated", "shard_missing")
_IDENTITY = (*_PLACE, "case", "model", "configuration", "started", "repeat", "waiver", "reused", "logs")


@dataclass(frozen=True)
class _Detail:
    """How much of a case is kept."""

    text: int
    facts: tuple[str, ...] | None = None
    """None keeps them all."""


# For red cases and for the others, from the most generous down. No case is ever left out.
_LEVELS = (
    (_Detail(MAX_TEXT), _Detail(MAX_TEXT)),
    (_Detail(MAX_TEXT), _Detail(0, (*_IDENTITY, "findings"))),
    (_Detail(MAX_TEXT), _Detail(0, _IDENTITY)),
    (_Detail(2000, _IDENTITY), _Detail(0, _PLACE)),
    (_Detail(200, (*_PLACE, "repeat")), _Detail(0, ("run",))),
    (_Detail(0, ("shard_missing",)), _Detail(0, ())),
)


def junit_text(results: Sequence[Result], runs: Sequence[RunRecord]) -> tuple[str, str | None]:
    """The file for cleaned results, and a note if it is not all that it should be."""
    for level in _LEVELS:
        last = level is _LEVELS[-1]
        if last or _may_fit(results, *level):
            data, elements = _serialise(_suites(results, runs, *level))
            if fits := len(data) <= MAX_BYTES and elements <= MAX_ELEMENTS:
                break
    # One bad character makes GitLab show no test at all, so never publish what has not been parsed.
    expat.ParserCreate().Parse(data, True)
    if not fits:
        return data.decode(), "junit.xml is too large for GitLab even without logs. Publish each job's own report."
    note = "junit.xml holds less output than the run gave, to stay within GitLab's limits."
    return data.decode(), None if level is _LEVELS[0] else note


def _may_fit(results: Sequence[Result], red: _Detail, other: _Detail) -> bool:
    """Judged from a sample, to spare a large merge the writing of files that it would throw away."""
    if len(results) <= _SAMPLE:
        return True
    data, elements = _serialise(_suites(random.Random(0).sample(results, _SAMPLE), (), red, other, in_one=True))
    return max(len(data) / MAX_BYTES, elements / MAX_ELEMENTS) * len(results) / _SAMPLE <= 0.95


def _suites(
    results: Sequence[Result], runs: Sequence[RunRecord], red: _Detail, other: _Detail, in_one: bool = False
) -> Iterator[Any]:
    records = {RUN_PROPERTY + printable(run.id): json.dumps(run.model_dump()) for run in runs}
    # A shard with no case still has to say that it ran.
    whole = in_one or (runs and not results)
    for name, members in ({"enginegate": list(results)} if whole else by_suite(results)).items():
        cases = [_case(result, red if result.outcome in RED else other) for result in members]
        properties = {"ran_on": one_line(place, 1000)} if (place := ran_on(members)) else {}
        yield junit_xml.TestSuite(name, cases, properties=properties | records)
        records = {}


def _serialise(suites: Iterator[Any]) -> tuple[bytes, int]:
    """The file, and how many elements it has."""
    # junit-xml's own last step searches the whole file for characters that are already gone, which is slow.
    root = ElementTree.Element("testsuites")
    root.extend([suite.build_xml_doc() for suite in suites])
    for key in ("tests", "failures", "errors", "skipped"):
        root.set(key, str(sum(int(suite.get(key, 0)) for suite in root)))
    root.set("time", f"{sum(float(suite.get('time', 0)) for suite in root):.3f}")
    text = f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'
    return text.encode(), sum(1 for _ in root.iter())


def _case(result: Result, detail: _Detail) -> Any:
    facts = result.facts
    if detail.facts is not None:
        facts = {key: facts[key] for key in detail.facts if key in facts}
    output = shortened(result.output, detail.text) if detail.text else ""
    # An empty line of facts stops output that only looks like one from being read as one.
    if facts or FACTS_MARK in output:
        output += "\n" * bool(output) + FACTS_MARK + as_json(facts)
    case = junit_xml.TestCase(result.name, result.classname, result.seconds, output)
    if result.outcome != "passed":
        # GitLab shows the element's text and ignores its message.
        text = shortened(result.message, max(detail.text, 200)) or result.outcome
        summary = text.partition("\n")[0][:200]
        text += REPEAT_MARK + printable(facts["repeat"]) if facts.get("repeat") else ""
        add = {"failed": case.add_failure_info, "errored": case.add_error_info, "skipped": case.add_skipped_info}
        add[result.outcome](summary, text)
    return case
