"""Sets two runs side by side: which checks changed their outcome, and what is no longer covered."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from enginegate.report.model import RED, Result, Verdict
from enginegate.report.moves import Move, case_of, fidelity_moves, speed_moves

ABSENT = "absent"
KINDS = ("new_failures", "lost_coverage", "fixed", "still_failing", "gained_coverage")
_JUDGED = ("passed", "failed")


@dataclass(frozen=True)
class Change:
    case: str
    check: str
    a: str
    b: str
    """The check's outcome in each run, or `absent`."""
    detail: str = ""


@dataclass(frozen=True)
class Comparison:
    changes: dict[str, list[Change]]
    """Under each of KINDS."""
    unchanged: int
    judged_in_both: int
    """Checks that passed or failed in both runs."""
    fidelity: list[Move]
    speed: list[Move]

    @property
    def verdict(self) -> Verdict:
        if self.changes["new_failures"] or self.changes["lost_coverage"]:
            return "failed"
        return "passed" if self.judged_in_both else "inconclusive"


def compare(run_a: Sequence[Result], run_b: Sequence[Result]) -> Comparison:
    first, second = ({(r.suite, r.classname, r.name): r for r in run} for run in (run_a, run_b))
    changes: dict[str, list[Change]] = {kind: [] for kind in KINDS}
    unchanged = 0
    for key, latest in (first | second).items():
        a, b = first.get(key), second.get(key)
        before, after = (result.outcome if result else ABSENT for result in (a, b))
        kind, detail = _kind(before, after), b.message if b else ""
        if a and b and before == after == "passed" and (lost := list(_newly_unreached(a, b))):
            kind, detail = "lost_coverage", f"not reached: {'; '.join(lost)}"
        if kind:
            changes[kind].append(Change(case_of(latest), latest.name, before, after, detail))
        else:
            unchanged += 1
    pairs = [(first[key], second[key]) for key in first if key in second]
    judged = sum(a.outcome in _JUDGED and b.outcome in _JUDGED for a, b in pairs)
    return Comparison(changes, unchanged, judged, list(fidelity_moves(pairs)), list(speed_moves(pairs)))


def _kind(a: str, b: str) -> str | None:
    if b == "failed":
        return "still_failing" if a == "failed" else "new_failures"
    if a == "passed":
        return None if b == "passed" else "lost_coverage"
    if b == "passed":
        return "fixed" if a in RED else "gained_coverage"
    if b == "errored":
        return "still_failing" if a in RED else "new_failures"
    # A failure that is no longer looked for has not been fixed.
    return "lost_coverage" if a == "failed" else None


def _newly_unreached(a: Result, b: Result) -> Iterator[str]:
    before = _unreached(a)
    for name, (start, text) in _unreached(b).items():
        if name not in before or start < before[name][0]:
            yield text


def _unreached(result: Result) -> dict[str, tuple[int, str]]:
    """Each boundary without the backend's own reason. One that starts at a position is known by where it starts."""
    found: dict[str, tuple[int, str]] = {}
    for finding in result.facts.get("findings", ()):
        for text in re.split(r"; (?![^(]*\))", finding["summary"]) if finding["gate"] == "not reached" else ():
            span = re.fullmatch(r"positions from (\d+) to \d+", text)
            name, entry = ("positions", (int(span[1]), text)) if span else (text.partition(" (")[0], (0, text))
            found[name] = min(entry, found.get(name, entry))
    return found
