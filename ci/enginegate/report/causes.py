"""Groups the checks that did not pass by their cause, so that every view of a report tells one defect once."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from enginegate.report.results import RED, Result, headline

_NUMBER = r"0x[0-9a-f]+|(?<![\w.])\d[\d.]*(e[-+]?\d+)?"
"""An address, or a number that is not part of a name such as fp16."""


@dataclass(frozen=True)
class Cause:
    """Some failures, or some errors, that seem to have one cause."""

    members: Sequence[Result]
    """The first is the one to show."""

    @property
    def headline(self) -> str:
        """One line that tells this cause from the others."""
        return headline(self.members[0])

    @property
    def advice(self) -> str:
        """What to do next, if there is more to say than the message does."""
        return ""


def causes_of(results: Sequence[Result]) -> list[Cause]:
    """Failures come before errors, and the cause of the most checks first."""
    groups: dict[str, list[Result]] = {}
    for result in results:
        if result.outcome in RED:
            groups.setdefault(_key(result), []).append(result)
    causes = [Cause(members) for members in groups.values()]
    return sorted(causes, key=lambda cause: (RED.index(cause.members[0].outcome), -len(cause.members)))


def _key(result: Result) -> str:
    case = result.facts.get("case") or "\0"
    line = headline(result).replace(case, "")
    return result.outcome + re.sub(_NUMBER, "#", line)
