"""Names the known fault of an engine's release that explains a failure."""

from collections.abc import Mapping
from dataclasses import replace

from enginegate.contract import Gap
from enginegate.gates.verdict import Finding

_SIGNS: dict[Gap, tuple[str, ...]] = {
    "penalties": ("a repetition penalty",),
    "seeds": (" seed",),
    "repeated prompts": ("before what its tokens spell",),
    "LongRoPE": ("over their limits",),
    "sampled drafts": ("is not the engine's likeliest", "is not the best under", "is outside the top-"),
}
"""The words by which a gate's problem shows that it may be that gap."""


def with_known_gaps(finding: Finding, gaps: Mapping[Gap, str]) -> Finding:
    """A known gap is still a wrong answer, but its reader should not have to find the cause again."""
    notes = [note for gap, note in gaps.items() if any(sign in finding.summary for sign in _SIGNS[gap])]
    if finding.outcome != "failed" or not notes:
        return finding
    return replace(finding, summary="\n".join([finding.summary, *notes]))
