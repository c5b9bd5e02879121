"""Writes junit.xml, with junit-xml, small enough for GitLab to read."""

import json
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree
from xml.parsers import expat

import junit_xml

from enginegate.plan.clipping import clipped
from enginegate.report.clean import as_json
from enginegate.report.junit import FACTS_MARK, REPEAT_MARK, RUN_PROPERTY
from enginegate.report.results import RED, Result, by_suite, ran_on
from enginegate.report.runs import RunRecord
from enginegate.report.text import MAX_TEXT, one_line, printable, shortened

MAX_BYTES = 29_000_000
MAX_ELEMENTS = 250_000
"""GitLab drops a whole file of 30 MB, and has failed on more elements than this."""
_SAMPLE = 1000
"""How many results are written to estimate the size of the whole file."""
_SAMPLE_MARGIN = 0.95
"""The share of a limit that an estimate may reach."""
_SHORT_MESSAGE = 200
"""The length of a message's summary, and the least limit on the message itself."""
_MAX_RAN_ON = 1000
_PLACE = ("run", "backend", "device", "emulated", "shard_missing", "switched_off")
_IDENTITY = (*_PLACE, "case", "model", "source", "configuration", "started", "repeat", "waiver", "reused", "logs")


@dataclass(frozen=True)
class _Detail:
    """How much of a case is kept."""

    text: int
    """The characters of its output, and of its message."""
    facts: tuple[str, ...] | None = None
    """None keeps them all."""


@dataclass(frozen=True)
class _Level:
    """How much a file keeps of red cases, and of the others."""

    red: _Detail
    other: _Detail


_LEVELS = (
    _Level(red=_Detail(MAX_TEXT), other=_Detail(MAX_TEXT)),
    _Level(red=_Detail(MAX_TEXT), other=_Detail(0, (*_IDENTITY, "findings"))),
    _Level(red=_Detail(MAX_TEXT), other=_Detail(0, _IDENTITY)),
    _Level(red=_Detail(2000, (*_IDENTITY, "suspects")), other=_Detail(0, _PLACE)),
    _Level(red=_Detail(200, (*_PLACE, "repeat")), other=_Detail(0, ("run", "switched_off"))),
    _Level(red=_Detail(0, ("shard_missing",)), other=_Detail(0, ("switched_off",))),
)
"""From the most generous down. No case is ever left out."""


def junit_text(results: Sequence[Result], runs: Sequence[RunRecord]) -> tuple[str, str | None]:
    """The file for cleaned results, and a note if it is not all that it should be."""
    for level in _LEVELS:
        if level is _LEVELS[-1] or _may_fit(results, level):
            data, elements = _serialise(_suites(results, runs, level))
            fits = len(data) <= MAX_BYTES and elements <= MAX_ELEMENTS
            if fits:
                break
    # One bad character makes GitLab show no test at all, so never publish what has not been parsed.
    expat.ParserCreate().Parse(data, True)
    text = data.decode()
    if not fits:
        return text, "junit.xml is too large for GitLab even without logs. Publish each job's own report."
    if level is not _LEVELS[0]:
        return text, "junit.xml holds less output than the run gave, to stay within GitLab's limits."
    return text, None


def _may_fit(results: Sequence[Result], level: _Level) -> bool:
    """Estimate from a sample, to spare a large merge the writing of files that it would throw away."""
    if len(results) <= _SAMPLE:
        return True
    sample = random.Random(0).sample(results, _SAMPLE)
    data, elements = _serialise(_suites(sample, (), level, in_one=True))
    share_of_limit = max(len(data) / MAX_BYTES, elements / MAX_ELEMENTS)
    return share_of_limit * len(results) / _SAMPLE <= _SAMPLE_MARGIN


def _suites(results: Sequence[Result], runs: Sequence[RunRecord], level: _Level, in_one: bool = False) -> Iterator[Any]:
    """junit-xml's suites. The first holds the records of the runs."""
    records = {RUN_PROPERTY + printable(run.id): json.dumps(run.model_dump()) for run in runs}
    # A shard with no case still has to say that it ran.
    only_records = bool(runs) and not results
    suites = {"enginegate": list(results)} if in_one or only_records else by_suite(results)
    for name, members in suites.items():
        cases = [_case(result, level.red if result.outcome in RED else level.other) for result in members]
        properties = {}
        if place := ran_on(members):
            properties["ran_on"] = one_line(place, _MAX_RAN_ON)
        yield junit_xml.TestSuite(name, cases, properties=properties | records)
        records = {}


def _serialise(suites: Iterator[Any]) -> tuple[bytes, int]:
    """The file, and how many elements it has."""
    # junit-xml's own last step searches the whole file for characters that are already gone, which is slow.
    root = ElementTree.Element("testsuites")
    root.extend([suite.build_xml_doc() for suite in suites])
    for key in ("tests", "failures", "errors", "skipped"):
        total = sum(int(suite.get(key, 0)) for suite in root)
        root.set(key, str(total))
    seconds = sum(float(suite.get("time", 0)) for suite in root)
    root.set("time", f"{seconds:.3f}")
    text = f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'
    return text.encode(), sum(1 for _ in root.iter())


def _case(result: Result, detail: _Detail) -> Any:
    facts: Mapping[str, Any] = result.facts
    if detail.facts is not None:
        facts = {key: facts[key] for key in detail.facts if key in facts}
    output = shortened(result.output, detail.text) if detail.text else ""
    # An empty line of facts stops output that only looks like one from being read as one.
    if facts or FACTS_MARK in output:
        facts_line = FACTS_MARK + as_json(facts)
        output = f"{output}\n{facts_line}" if output else facts_line
    case = junit_xml.TestCase(result.name, result.classname, result.seconds, output)
    if result.outcome != "passed":
        # GitLab shows the element's text and ignores its message.
        text = shortened(result.message, max(detail.text, _SHORT_MESSAGE)) or result.outcome
        summary = clipped(text.partition("\n")[0], _SHORT_MESSAGE)
        if repeat := facts.get("repeat"):
            text += REPEAT_MARK + printable(repeat)
        add = {"failed": case.add_failure_info, "errored": case.add_error_info, "skipped": case.add_skipped_info}
        add[result.outcome](summary, text)
    return case
