"""A comparison as tables, for the terminal and for Markdown, and as JSON."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from enginegate.plan.clipping import clipped
from enginegate.report.compare import ABSENT, FIDELITY_FACTOR, KINDS, SPEED_FACTOR, Comparison, Move, OutcomeChange
from enginegate.report.files import write_files
from enginegate.report.results import Result, counts, ran_on, verdict
from enginegate.report.text import inline, plural

SCHEMA = 1
"""The version of compare.json."""
_ROWS_SHOWN = 40
_DETAIL_WIDTH = 200
_HEADLINES = {"failed": "REGRESSED", "passed": "NO REGRESSION", "inconclusive": "NO VERDICT, as no check ran in both"}
_FIDELITY_CAVEAT = "Lower is better. The gates decide what passes."
_SPEED_CAVEAT = "Each figure is from one run and has no error bars, so speed never changes the verdict."
Runs = Mapping[str, Mapping[str, Any]]
"""Under `a` and `b`, what `describe_run` gives for each run."""


@dataclass(frozen=True)
class Section:
    """One table of a comparison, with its title and the note below it."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""


def describe_run(path: Path, results: Sequence[Result]) -> dict[str, Any]:
    return {"path": str(path), "verdict": verdict(results), "counts": counts(results), "ran_on": ran_on(results)}


def write_comparison(comparison: Comparison, runs: Runs, out: Path) -> None:
    write_files({"compare.json": _json_text(comparison, runs), "compare.md": _markdown(comparison, runs)}, out)


def headline(comparison: Comparison) -> str:
    tally = ", ".join(f"{kind.replace('_', ' ')} {len(comparison.changes[kind])}" for kind in KINDS)
    return f"{_HEADLINES[comparison.verdict]}: {tally}, unchanged {comparison.unchanged}"


def about(comparison: Comparison, runs: Runs) -> Iterator[str]:
    """A line that introduces each run, and one for each pair of cases whose ids differ."""
    for name, run in runs.items():
        count = run["counts"]["tests"]
        line = f"{name.upper()}: {run['path']}: {run['verdict']}, {count} {plural(count, 'check')}"
        if run["ran_on"]:
            line += f"; {run['ran_on']}"
        yield line
    for in_a, in_b in comparison.paired.items():
        yield f"Paired: {in_a} of A with {in_b} of B"


def sections(comparison: Comparison) -> Iterator[Section]:
    for kind, changes in comparison.changes.items():
        if changes:
            yield _changes_section(kind, changes)
    yield _moves_section("Fidelity", comparison.fidelity, FIDELITY_FACTOR, _FIDELITY_CAVEAT)
    yield _moves_section("Speed", comparison.speed, SPEED_FACTOR, _SPEED_CAVEAT)


def _changes_section(kind: str, changes: Sequence[OutcomeChange]) -> Section:
    title = kind.replace("_", " ").capitalize()
    note = ""
    if any(change.b == ABSENT for change in changes):
        note = "`enginegate plan` says why a case was left out. If B has it under another id, give --pair."
    return _bounded(title, ("case", "check", "A", "B", "why"), _change_rows(changes), note)


def _change_rows(changes: Sequence[OutcomeChange]) -> list[Sequence[str]]:
    """The checks of a case that changed in one way are one row."""
    groups: dict[tuple[str, str, str, str], list[str]] = {}
    for change in changes:
        why = clipped(" ".join(change.detail.split()), _DETAIL_WIDTH)
        groups.setdefault((change.case, change.a, change.b, why), []).append(_without_case(change.check, change.case))
    rows: list[Sequence[str]] = []
    for (case, a, b, why), (first, *others) in groups.items():
        checks = f"{first} and {len(others)} more" if others else first
        rows.append((case, checks, a, b, why))
    return rows


def _moves_section(subject: str, moves: Sequence[Move], factor: float, caveat: str) -> Section:
    """The figures that moved, the furthest first."""
    moved = [move for move in moves if move.moved]
    moved.sort(key=lambda move: min(move.a, move.b) / max(move.a, move.b))
    title = f"{subject}: {len(moved)} of {len(moves)} figures moved by a factor of {factor:g} or more"
    note = caveat if moves else ""
    return _bounded(title, ("case", "check", "measure", "A", "B", "B/A"), [_move_row(move) for move in moved], note)


def _move_row(move: Move) -> Sequence[str]:
    ratio = f"{move.b / move.a:.2f}" if move.a else "-"
    return move.case, _without_case(move.check, move.case), move.measure, f"{move.a:.4g}", f"{move.b:.4g}", ratio


def _bounded(title: str, headings: Sequence[str], rows: Sequence[Sequence[str]], note: str) -> Section:
    if len(rows) > _ROWS_SHOWN:
        note = f"{len(rows) - _ROWS_SHOWN} more rows are in compare.json (--out). {note}".strip()
    return Section(title, headings, rows[:_ROWS_SHOWN], note)


def _without_case(check: str, case: str) -> str:
    return check.replace(f"[{case}]", "")


def _markdown(comparison: Comparison, runs: Runs) -> str:
    lines = ["## enginegate compare", "", headline(comparison), ""]
    lines += [f"- {inline(line)}" for line in about(comparison, runs)]
    for section in sections(comparison):
        lines += ["", f"### {section.title}"]
        if section.rows:
            rule = "|---" * len(section.headings) + "|"
            lines += ["", _markdown_row(section.headings), rule]
            lines += [_markdown_row(row) for row in section.rows]
        if section.note:
            lines += ["", section.note]
    return "\n".join(lines) + "\n"


def _markdown_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(inline, cells))} |"


def _json_text(comparison: Comparison, runs: Runs) -> str:
    fields = asdict(comparison)
    changes = fields.pop("changes")
    document = {"schema": SCHEMA, "verdict": comparison.verdict, **runs, **changes, **fields}
    return json.dumps(document, indent=1) + "\n"
