"""index.html: one file that needs no network. Its data is JSON, which its script only ever shows as text."""

import base64
import hashlib
import html
import json
from collections.abc import Mapping, Sequence
from importlib import resources
from string import Template
from typing import Any

from enginegate.report.causes import Cause, causes_of
from enginegate.report.clean import as_json
from enginegate.report.page import plain
from enginegate.report.results import RED, Result, counts, verdict
from enginegate.report.runs import RunRecord
from enginegate.report.text import one_line, printable
from enginegate.report.untested import Untested, not_tested, without_phrase

MAX_ROWS = 20_000
MAX_DETAIL_BYTES = 16_000_000
"""Past either, red checks keep their place and their detail before any other does."""
MAX_UNTESTED = 5000
"""The things not tested that the page lists. Its headline counts them all."""
_STYLES = ("theme.css", "layout.css")
_SCRIPTS = (
    "dom.js",
    "checks.js",
    "view.js",
    "terms.js",
    "plot.js",
    "layers.js",
    "detail.js",
    "filters.js",
    "lists.js",
    "speed.js",
    "grid.js",
    "timeline.js",
    "machines.js",
    "main.js",
)
_LEAN_FACTS = (
    *("case", "model", "configuration", "run", "started", "lane"),
    *("backend", "device", "emulated", "resumed", "reused", "waiver"),
)
"""The facts that a check keeps when there is no room for its detail."""
_RANK = {"failed": 0, "errored": 1, "skipped": 2, "passed": 3}
_MAX_PHRASE = 1000
_MAX_LEAN_MESSAGE = 200
_MAX_RED_OUTPUT = 8000
_MAX_OTHER_OUTPUT = 1000
_ESCAPED_BRACKET = "\\u003c"
"""Stands for `<` in the data, so that no text can end the element that holds it."""

_Marks = dict[str, dict[str, Any]]
"""By a check's key, the fields of its row that tie it to a cause and to what was not tested."""


def page_html(results: Sequence[Result], runs: Sequence[RunRecord]) -> str:
    """The page for cleaned results."""
    style = "".join(map(_asset, _STYLES))
    script = '"use strict";\n' + "".join(map(_asset, _SCRIPTS))
    causes = causes_of(results)
    untested = not_tested(results, runs)
    return Template(_asset("page.html")).substitute(
        verdict=verdict(results),
        title=html.escape(one_line(verdict(results) + without_phrase(results), _MAX_PHRASE)),
        sentence=plain.sentence(results, causes, untested),
        origins=plain.origins(results, runs),
        causes=plain.cause_list(causes),
        untested=plain.untested_list(untested),
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        data=_data(results, runs, causes, untested).replace("<", _ESCAPED_BRACKET),
    )


def _data(
    results: Sequence[Result], runs: Sequence[RunRecord], causes: Sequence[Cause], untested: Sequence[Untested]
) -> str:
    """The JSON that the page's script shows."""
    marks = _marks(causes, untested)
    partial = sum("partial" in mark for mark in marks.values())
    head = {
        "counts": counts(results) | {"partial": partial, "untested": len(untested)},
        "causes": [
            {
                "headline": cause.headline,
                "advice": cause.advice,
                "first": _key(cause.members[0]),
                "size": len(cause.members),
            }
            for cause in causes[:MAX_ROWS]
        ],
        "untested": [
            {"kind": one.kind, "what": one_line(one.what, _MAX_PHRASE), "size": len(one.checks)}
            for one in untested[:MAX_UNTESTED]
        ],
        # `untested` has what they left out, which may be long.
        "runs": [run.model_dump(exclude={"left_out"}) for run in runs],
    }
    open_head = json.dumps(head).removesuffix("}")
    checks = ",\n".join(_rows(results, causes, marks))
    return f'{open_head},"checks":[\n{checks}]}}'


def _key(result: Result) -> str:
    """What names a check in the page's address. No two cleaned results share it."""
    return f"{result.classname}::{result.name}"


def _marks(causes: Sequence[Cause], untested: Sequence[Untested]) -> _Marks:
    marks: _Marks = {}
    for number, cause in enumerate(causes):
        for result in cause.members:
            marks[_key(result)] = {"cause": number}
    for number, one in enumerate(untested):
        for result in one.checks:
            mark = marks.setdefault(_key(result), {})
            if number < MAX_UNTESTED:
                mark.setdefault("untested", []).append(number)
            if result.outcome == "passed":
                mark["partial"] = True
    return marks


def _rows(results: Sequence[Result], causes: Sequence[Cause], marks: _Marks) -> list[str]:
    """The JSON of each check that fits, in the results' order. The first of each cause has the first claim to room."""
    firsts = {_key(cause.members[0]) for cause in causes}
    by_claim = sorted(results, key=lambda result: (_key(result) not in firsts, _RANK[result.outcome]))
    growth_of_a_bracket = len(_ESCAPED_BRACKET) - 1
    room = MAX_DETAIL_BYTES
    rows = {}
    for result in by_claim[:MAX_ROWS]:
        row = as_json(_row(result, whole=room > 0) | marks.get(_key(result), {}))
        rows[id(result)] = row
        room -= len(row) + growth_of_a_bracket * row.count("<")
    return [rows[id(result)] for result in results if id(result) in rows]


def _row(result: Result, whole: bool) -> dict[str, Any]:
    row = {
        "suite": result.suite,
        "classname": result.classname,
        "name": result.name,
        "outcome": result.outcome,
        "seconds": round(result.seconds, 3),
    }
    if not whole:
        facts: Mapping[str, Any] = result.facts
        lean = {key: facts[key] for key in _LEAN_FACTS if key in facts}
        return row | {"message": printable(result.message, _MAX_LEAN_MESSAGE), "facts": lean, "cut": True}
    output = result.output
    for finding in result.facts.get("findings", ()):  # the page lists them already
        output = output.replace(f"{finding['gate']}: {finding['summary']}", "", 1)
    limit = _MAX_RED_OUTPUT if result.outcome in RED else _MAX_OTHER_OUTPUT
    output = printable(output.strip(), limit)
    return row | {"message": result.message, "output": output, "facts": result.facts}


def _asset(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    """How the page's content security policy names a script or a style that it allows."""
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
