"""index.html: one file that needs no network. Its data is JSON, which its script only ever shows as text."""

import base64
import hashlib
import html
import json
from collections.abc import Mapping, Sequence
from importlib import resources
from string import Template
from typing import Any

from enginegate.report.causes import causes_of
from enginegate.report.clean import as_json
from enginegate.report.results import RED, Result, counts, headline, ran_on, skip_reasons, verdict
from enginegate.report.runs import RunRecord
from enginegate.report.text import one_line, plural, printable

MAX_ROWS = 20_000
MAX_DETAIL_BYTES = 16_000_000
"""Past either, red checks keep their place and their detail before any other does."""
_STYLES = ("theme.css", "layout.css")
_SCRIPTS = ("dom.js", "plot.js", "detail.js", "speed.js", "grid.js", "timeline.js", "machines.js", "main.js")
_LEAN_FACTS = ("case", "model", "configuration", "run", "started", "backend", "device", "resumed", "reused", "lane")
"""The facts that a check keeps when there is no room for its detail."""
_RANK = {"failed": 0, "errored": 1, "skipped": 2, "passed": 3}
_CAUSES_WITHOUT_SCRIPT = 20
_SKIP_REASONS_SHOWN = 20
_MAX_RAN_ON = 600
_MAX_LEAN_MESSAGE = 200
_MAX_RED_OUTPUT = 8000
_MAX_OTHER_OUTPUT = 1000
_ESCAPED_BRACKET = "\\u003c"
"""Stands for `<` in the data, so that no text can end the element that holds it."""


def page_html(results: Sequence[Result], runs: Sequence[RunRecord]) -> str:
    """The page for cleaned results. The verdict is plain HTML, for servers such as Jenkins that let no script run."""
    style = "".join(map(_asset, _STYLES))
    script = '"use strict";\n' + "".join(map(_asset, _SCRIPTS))
    causes = [cause.members for cause in causes_of(results)]
    plain_causes = [
        f"<li><b>{html.escape(members[0].name)}</b>: {html.escape(headline(members[0]))}</li>"
        for members in causes[:_CAUSES_WITHOUT_SCRIPT]
    ]
    return Template(_asset("page.html")).substitute(
        verdict=verdict(results),
        sentence=_sentence(counts(results), len(causes)),
        causes="".join(plain_causes),
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        data=_data(results, runs, causes).replace("<", _ESCAPED_BRACKET),
    )


def _sentence(tally: dict[str, int], causes: int) -> str:
    """The outcome in words, such as "2 of 40 checks failed, from 1 cause"."""
    if not tally["tests"]:
        return "Nothing ran."
    checks = f"{tally['tests']:,} {plural(tally['tests'], 'check')}"
    if not causes:
        ending = "; the rest were skipped." if tally["skipped"] else "."
        return f"{tally['passed']:,} of {checks} passed{ending}"
    if tally["failed"]:
        text = f"{tally['failed']:,} of {checks} failed"
        if tally["errored"]:
            text += f" and {tally['errored']:,} gave no verdict"
    else:
        text = f"{tally['errored']:,} of {checks} gave no verdict"
    return f"{text}, from {causes:,} {plural(causes, 'cause')}."


def _data(results: Sequence[Result], runs: Sequence[RunRecord], causes: Sequence[Sequence[Result]]) -> str:
    """The JSON that the page's script shows."""
    head = {
        "counts": counts(results),
        "ran_on": one_line(ran_on(results), _MAX_RAN_ON),
        "skips": list(skip_reasons(results).items())[:_SKIP_REASONS_SHOWN],
        "causes": [_shared_headline(members) for members in causes[:MAX_ROWS]],
        "runs": [run.model_dump() for run in runs],
    }
    open_head = json.dumps(head).removesuffix("}")
    checks = ",\n".join(_rows(results, causes))
    return f'{open_head},"checks":[\n{checks}]}}'


def _rows(results: Sequence[Result], causes: Sequence[Sequence[Result]]) -> list[str]:
    """The JSON of each check that fits, in the results' order. The first of each cause has the first claim to room."""
    cause_of = {id(result): number for number, members in enumerate(causes) for result in members}
    firsts = {id(members[0]) for members in causes}
    by_claim = sorted(results, key=lambda result: (id(result) not in firsts, _RANK[result.outcome]))
    growth_of_a_bracket = len(_ESCAPED_BRACKET) - 1
    room = MAX_DETAIL_BYTES
    rows = {}
    for result in by_claim[:MAX_ROWS]:
        row = as_json(_row(result, cause_of.get(id(result)), whole=room > 0))
        rows[id(result)] = row
        room -= len(row) + growth_of_a_bracket * row.count("<")
    return [rows[id(result)] for result in results if id(result) in rows]


def _shared_headline(members: Sequence[Result]) -> str:
    """One headline for all the results of a cause, made word by word."""
    lines = {headline(result) for result in members}
    columns = zip(*(line.split() for line in lines), strict=False)
    return " ".join(_shared_word(set(words)) for words in columns)


def _shared_word(words: set[str]) -> str:
    """Where they differ, whole numbers become a range and anything else an ellipsis."""
    if len(words) == 1:
        return words.pop()
    if all(word.isdecimal() for word in words):
        return f"{min(words, key=int)}\u2013{max(words, key=int)}"
    return "\u2026"


def _row(result: Result, cause: int | None, whole: bool) -> dict[str, Any]:
    row = {
        "suite": result.suite,
        "classname": result.classname,
        "name": result.name,
        "outcome": result.outcome,
        "seconds": round(result.seconds, 3),
        "cause": cause,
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
