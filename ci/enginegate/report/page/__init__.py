"""index.html: one file that needs no network. Its data is JSON, which its script only ever shows as text."""

import base64
import hashlib
import html
import json
from collections.abc import Sequence
from importlib import resources
from string import Template
from typing import Any

from enginegate.report.clean import as_json
from enginegate.report.results import RED, Result, by_cause, counts, headline, ran_on, skip_reasons, verdict
from enginegate.report.runs import RunRecord
from enginegate.report.text import one_line, printable

MAX_ROWS = 20_000
MAX_DETAIL_BYTES = 16_000_000
"""Past either, red checks keep their place and their detail before any other does."""
_STYLES = ("theme.css", "layout.css")
_SCRIPTS = ("dom.js", "plot.js", "detail.js", "speed.js", "grid.js", "timeline.js", "machines.js", "main.js")
_LEAN_FACTS = ("case", "model", "configuration", "run", "started", "backend", "device", "resumed", "reused", "lane")
_RANK = {"failed": 0, "errored": 1, "skipped": 2, "passed": 3}
_CAUSES_WITHOUT_SCRIPT = 20


def page_html(results: Sequence[Result], runs: Sequence[RunRecord]) -> str:
    """Takes cleaned results. The verdict is plain HTML, for servers such as Jenkins that let no script run."""
    style = "".join(map(_asset, _STYLES))
    script = '"use strict";\n' + "".join(map(_asset, _SCRIPTS))
    causes = sorted(by_cause(results, loosely=True).values(), key=lambda own: (_RANK[own[0].outcome], -len(own)))
    plain = [
        f"<li><b>{html.escape(own[0].name)}</b>: {html.escape(headline(own[0]))}</li>"
        for own in causes[:_CAUSES_WITHOUT_SCRIPT]
    ]
    return Template(_asset("page.html")).substitute(
        verdict=verdict(results),
        sentence=_sentence(counts(results), len(causes)),
        causes="".join(plain),
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        data=_data(results, runs, causes).replace("<", "\\u003c"),
    )


def _sentence(tally: dict[str, int], causes: int) -> str:
    if not tally["tests"]:
        return "Nothing ran."
    words = {"failed": "failed", "errored": "gave no verdict"} if causes else {"passed": "passed"}
    (first, said), *rest = [(tally[key], word) for key, word in words.items() if tally[key]] or [(0, "passed")]
    text = f"{first:,} of {tally['tests']:,} check{'s' * (tally['tests'] != 1)} {said}"
    text += "".join(f" and {times:,} {word}" for times, word in rest)
    if causes:
        return f"{text}, from {causes:,} cause{'s' * (causes != 1)}."
    return text + ("; the rest were skipped." if tally["skipped"] else ".")


def _data(results: Sequence[Result], runs: Sequence[RunRecord], causes: Sequence[Sequence[Result]]) -> str:
    cause_of = {id(result): number for number, members in enumerate(causes) for result in members}
    firsts = {id(members[0]) for members in causes}
    kept = sorted(results, key=lambda result: (id(result) not in firsts, _RANK[result.outcome]))[:MAX_ROWS]
    room, rows = MAX_DETAIL_BYTES, {}
    for result in kept:
        row = as_json(_row(result, cause_of.get(id(result)), whole=room > 0))
        rows[id(result)], room = row, room - len(row) - 5 * row.count("<")
    head = {
        "counts": counts(results),
        "ran_on": one_line(ran_on(results), 600),
        "skips": list(skip_reasons(results).items())[:20],
        "causes": [_shared_headline(members) for members in causes[:MAX_ROWS]],
        "runs": [run.model_dump() for run in runs],
    }
    checks = ",\n".join(rows[id(result)] for result in results if id(result) in rows)
    return f'{json.dumps(head)[:-1]},"checks":[\n{checks}]}}'


def _shared_headline(members: Sequence[Result]) -> str:
    """Where they differ, whole numbers become a range and anything else an ellipsis."""

    def shared(words: set[str]) -> str:
        if len(words) == 1:
            return words.pop()
        whole = all(word.isdecimal() for word in words)
        return f"{min(words, key=int)}\u2013{max(words, key=int)}" if whole else "\u2026"

    lines = {headline(result) for result in members}
    return " ".join(shared(set(words)) for words in zip(*(line.split() for line in lines), strict=False))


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
        facts = {key: result.facts[key] for key in _LEAN_FACTS if key in result.facts}
        return row | {"message": printable(result.message, 200), "facts": facts, "cut": True}
    output = result.output
    for finding in result.facts.get("findings", ()):  # the page lists them already
        output = output.replace(f"{finding['gate']}: {finding['summary']}", "", 1)
    output = printable(output.strip(), 8000 if result.outcome in RED else 1000)
    return row | {"message": result.message, "output": output, "facts": result.facts}


def _asset(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
