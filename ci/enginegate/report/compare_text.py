"""A comparison as tables, for the terminal and for Markdown, and as JSON."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from enginegate.report.compare import ABSENT, FIDELITY_FACTOR, KINDS, SPEED_FACTOR, Comparison, Move, OutcomeChange
from enginegate.report.text import inline

SCHEMA = 1
_ROWS_SHOWN = 40
_DETAIL_WIDTH = 200
_HEADLINES = {"failed": "REGRESSED", "passed": "NO REGRESSION", "inconclusive": "NO VERDICT, as no check ran in both"}
_SPEED_CAVEAT = "Each figure is from one run and has no error bars, so speed never changes the verdict."
Runs = Mapping[str, Mapping[str, Any]]
"""Under `a` and `b`, each run's path, verdict, counts and ran_on."""


@dataclass(frozen=True)
class Section:
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""


def headline(comparison: Comparison) -> str:
    tally = ", ".join(f"{kind.replace('_', ' ')} {len(comparison.changes[kind])}" for kind in KINDS)
    return f"{_HEADLINES[comparison.verdict]}: {tally}, unchanged {comparison.unchanged}"


def about(runs: Runs) -> Iterator[str]:
    for name, run in runs.items():
        count = run["counts"]["tests"]
        where = f"; {run['ran_on']}" if run["ran_on"] else ""
        yield f"{name.upper()}: {run['path']}: {run['verdict']}, {count} check{'s' * (count != 1)}{where}"


def sections(comparison: Comparison) -> Iterator[Section]:
    for kind, changes in comparison.changes.items():
        if changes:
            note = "`enginegate plan` says why a case was left out." * any(c.b == ABSENT for c in changes)
            title = kind.replace("_", " ").capitalize()
            yield _bounded(title, ("case", "check", "A", "B", "why"), _grouped(changes), note)
    yield _moves("Fidelity", comparison.fidelity, FIDELITY_FACTOR, "Lower is better. The gates decide what passes.")
    yield _moves("Speed", comparison.speed, SPEED_FACTOR, _SPEED_CAVEAT)


def _grouped(changes: Sequence[OutcomeChange]) -> list[Sequence[str]]:
    """A case whose checks all changed in one way is one row."""
    groups: dict[tuple[str, str, str, str], list[str]] = {}
    for change in changes:
        why = " ".join(change.detail.split())[:_DETAIL_WIDTH]
        groups.setdefault((change.case, change.a, change.b, why), []).append(_short(change.check, change.case))
    return [
        (case, first + (f" and {len(others)} more" if others else ""), a, b, why)
        for (case, a, b, why), (first, *others) in groups.items()
    ]


def _moves(title: str, moves: Sequence[Move], factor: float, caveat: str) -> Section:
    moved = sorted((move for move in moves if move.moved), key=lambda move: min(move.a, move.b) / max(move.a, move.b))
    rows: list[Sequence[str]] = [
        (m.case, _short(m.check, m.case), m.measure, f"{m.a:.4g}", f"{m.b:.4g}", _ratio(m)) for m in moved
    ]
    title = f"{title}: {len(moved)} of {len(moves)} figures moved by a factor of {factor:g} or more"
    return _bounded(title, ("case", "check", "measure", "A", "B", "B/A"), rows, caveat * bool(moves))


def _ratio(move: Move) -> str:
    return f"{move.b / move.a:.2f}" if move.a else "-"


def _bounded(title: str, headings: Sequence[str], rows: list[Sequence[str]], note: str = "") -> Section:
    more = f"{len(rows) - _ROWS_SHOWN} more rows are in compare.json (--out). " if len(rows) > _ROWS_SHOWN else ""
    return Section(title, headings, rows[:_ROWS_SHOWN], (more + note).strip())


def _short(check: str, case: str) -> str:
    return check.replace(f"[{case}]", "")


def markdown(comparison: Comparison, runs: Runs) -> str:
    lines = ["## enginegate compare", "", headline(comparison), "", *(f"- {inline(line)}" for line in about(runs))]
    for section in sections(comparison):
        lines += ["", f"### {section.title}"]
        if section.rows:
            head, *body = (f"| {' | '.join(map(inline, row))} |" for row in (section.headings, *section.rows))
            lines += ["", head, "|---" * len(section.headings) + "|", *body]
        lines += ["", section.note] * bool(section.note)
    return "\n".join(lines) + "\n"


def json_text(comparison: Comparison, runs: Runs) -> str:
    fields = asdict(comparison)
    document = {"schema": SCHEMA, "verdict": comparison.verdict, **runs, **fields.pop("changes"), **fields}
    return json.dumps(document, indent=1) + "\n"
