"""What a run did not test. Every view of a report gives its count in the headline, and lists it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from enginegate.report.results import Result, skip_reason
from enginegate.report.runs import RunRecord
from enginegate.report.text import plural

Kind = Literal["switched off", "skipped", "not reached", "left out"]
"""Jobs of a pipeline, whole checks, a part of what a check was after, and cases or suites that were never planned."""
_KINDS: tuple[Kind, ...] = ("switched off", "skipped", "not reached", "left out")


@dataclass(frozen=True)
class Untested:
    """One thing that was not tested, with the checks that it concerns. What was left out concerns none."""

    kind: Kind
    what: str
    checks: list[Result] = field(default_factory=list)

    def __str__(self) -> str:
        if self.kind == "switched off" or not self.checks:
            return f"{self.kind}: {self.what}"
        return f"{self.kind} in {len(self.checks):,} {plural(len(self.checks), 'check')}: {self.what}"


def not_tested(results: Sequence[Result], runs: Sequence[RunRecord]) -> list[Untested]:
    """Each thing once. Of one kind, that which concerns the most checks comes first."""
    found: dict[tuple[Kind, str], list[Result]] = {}
    for result in results:
        for key in dict.fromkeys(_gaps(result)):
            found.setdefault(key, []).append(result)
    for run in runs:
        for what in run.left_out:
            found.setdefault(("left out", what), [])
    untested = [Untested(kind, what, checks) for (kind, what), checks in found.items()]
    return sorted(untested, key=lambda one: (_KINDS.index(one.kind), -len(one.checks)))


def count_phrase(untested: Sequence[Untested]) -> str:
    """For a headline, such as "3 things not tested". Empty if there are none."""
    if not untested:
        return ""
    return f"{len(untested):,} {plural(len(untested), 'thing')} not tested"


def without_phrase(results: Sequence[Result]) -> str:
    """What follows the verdict of a pipeline that had jobs switched off, such as " without the GPU jobs"."""
    jobs = dict.fromkeys(result.facts["switched_off"] for result in results if result.facts.get("switched_off"))
    if not jobs:
        return ""
    return f" without {' and '.join(jobs)}"


def _gaps(result: Result) -> Iterator[tuple[Kind, str]]:
    if result.facts.get("switched_off"):
        yield "switched off", skip_reason(result)
    elif result.outcome == "skipped":
        yield "skipped", skip_reason(result)
    else:
        for finding in result.facts.get("findings", ()):
            if finding["gate"] == "not reached":
                for what in _items(finding):
                    yield "not reached", what


def _items(finding: Mapping[str, Any]) -> Sequence[str]:
    """A report of the first release has only their summary."""
    items: Sequence[str] = finding.get("details") or [finding["summary"]]
    return items
