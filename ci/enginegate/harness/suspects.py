"""Searches for the fault behind a check whose numbers have failed, and adds what it finds to the failure."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from enginegate.contract import Floats
from enginegate.directions import Change, Knob, Observation
from enginegate.errors import GateError
from enginegate.gates import suspects
from enginegate.gates.direction import plot_of
from enginegate.gates.suspects import Lead, Searched, Suspect, Tried
from enginegate.gates.traces import FLOOR, Trace
from enginegate.gates.verdict import Finding
from enginegate.harness.context import CaseContext
from enginegate.harness.differences import differences
from enginegate.harness.observing import Observer
from enginegate.harness.remote import reference_worker
from enginegate.harness.scoring import Scored
from enginegate.report.text import first_and_more

_OF_TASKS = ("ROUGE-1", "exact match")
_ON_NUMBERS = ("fidelity", "direction", "choices", "quality", "scales", "KV scales", "adapter", *_OF_TASKS)
"""The gates that a wrong tensor can fail."""
_LONGEST = 1100
_FEWEST_TOKENS = 320
"""How many tokens the search takes for a fault that stands out of the rounding."""
_LEADS = 8
_REFINEMENTS = 6
_MORE_ROUNDS = 2
"""How many changes of each sort a round tries, and how often. Each round is one pass over a streamed model."""
_WHOLLY = 0.97
"""The search ends once a suspect explains this much."""
_NEARLY = 0.85
"""An earlier check's suspect stands if it explains this share of what it did there."""
_FRUITLESS_SEARCHES = 2
"""After so many in one case, later checks only try the suspects that there are. The direction check always searches."""
NONE_FOUND = "no single block or kind of fault explains the error, so none is named"


class Search:
    """One search, over some observations."""

    def __init__(self, observer: Observer, observations: Sequence[Observation], stands_out: bool) -> None:
        self._observer = observer
        self._observations = observations
        self._stands_out = stands_out
        self._before: Floats | None = None
        self._tried: list[Tried] = []
        self.leads: list[Lead] = []

    def confirm(self, changes: Sequence[Change]) -> list[Suspect]:
        """Try these changes too, and return the suspects among all that have been tried."""
        observer = self._observer
        if self._before is None:
            changes = [suspects.FLATTER, *changes]
        wanted = [None, *changes] if self._before is None else list(changes)
        errors = observer.context.compute(
            reference_worker.try_changes, observer.exact, self._observations, wanted, not self._stands_out
        )
        if self._before is None:
            self._before = errors.pop(0)
        self._tried += [
            suspects.fit(change, self._before, after) for change, after in zip(changes, errors, strict=True)
        ]
        return suspects.suspects_among(self._tried, self._before)

    def run(self) -> list[Suspect]:
        self.leads = suspects.leads_of(self._observer.slopes(self._observations, fine=True))
        found = self.confirm(suspects.new_leads(self.leads, [], _LEADS))
        for _ in range(_MORE_ROUNDS):
            changes = suspects.refinements(self.leads, self._tried, _REFINEMENTS)
            if not (found and found[0].is_confirmed):
                changes += suspects.new_leads(self.leads, self._tried, _LEADS)
            if not changes or (found and found[0].explains >= _WHOLLY):
                break
            found = self.confirm(changes)
        return found


def with_suspects(
    finding: Finding, observer: Observer, observations: Sequence[Observation], stands_out: bool, always: bool = False
) -> Finding:
    """The failed finding, with its suspects. Whatever goes wrong in the search, the failure stands."""
    check = observer.context.check
    try:
        found, note = _find(observer, observations, stands_out, always)
    except GateError as error:
        reason = str(error).partition("\n")[0]
        found = []
        note = f"none could be looked for, since {reason}"
    if not check.suspects:
        check.suspects = [suspect.as_fact() for suspect in found]
    sentences = [suspect.sentence for suspect in found] or [note]
    labels = ["cause", *["or else"] * len(sentences)]
    lines = [f"  {label}: {sentence}" for label, sentence in zip(labels, sentences, strict=False)]
    return replace(finding, summary="\n".join([finding.summary, *lines]))


def _find(
    observer: Observer, observations: Sequence[Observation], stands_out: bool, always: bool
) -> tuple[list[Suspect], str]:
    """The suspects, and what to say if there are none. One fault mostly fails many checks, so it is tried first."""
    context = observer.context
    earlier = context.searches.setdefault(observer.exact, [])
    search = Search(observer, observations, stands_out)
    known = [outcome for outcome in earlier if outcome.suspects]
    if known and stands_out:
        last = known[-1]
        found = search.confirm([suspect.change for suspect in last.suspects])
        if found and found[0].explains >= _NEARLY * last.suspects[0].explains:
            context.check.by_layer = context.check.by_layer or last.plot
            return found, ""
    if len(earlier) - len(known) >= _FRUITLESS_SEARCHES and not always:
        return [], "none was found for this case's earlier checks, so none was looked for here"
    found = search.run()
    plot = plot_of(_best_scores(search.leads), "score")
    earlier.append(Searched(found, plot))
    context.check.by_layer = context.check.by_layer or plot
    return found, NONE_FOUND


def _best_scores(leads: Sequence[Lead]) -> list[tuple[Knob, float]]:
    best: dict[Knob, float] = {}
    for lead in leads:
        best.setdefault(replace(lead.change.knob, kind="gain"), lead.score)
    return list(best.items())


def first_by(observations: Sequence[Observation], order: Sequence[float], tokens: float = 0) -> list[Observation]:
    """Those that are lowest in `order`, until they have so many tokens, and no fewer than a plain fault needs."""
    chosen: list[Observation] = []
    for place in np.argsort(order, kind="stable"):
        if sum(len(observation.tokens) for observation in chosen) >= max(tokens, _FEWEST_TOKENS):
            break
        chosen.append(observations[place])
    return chosen


def explain(finding: Finding, observer: Observer, scored: Sequence[Scored], traces: Sequence[Trace]) -> Finding:
    """A finding on the size of an error, with its suspects if it has failed."""
    if finding.outcome != "failed":
        return finding
    pairs = [(item, trace) for item, trace in zip(scored, traces, strict=True) if observer.can_use(item, _LONGEST)]
    observations = observer.observe([item for item, _ in pairs]) if pairs else None
    if not observations:
        observer.context.check.suspects = observer.context.check.suspects or []
        return finding
    chosen = first_by(observations, [-_worst_phase(trace) for _, trace in pairs])
    return with_suspects(finding, observer, chosen, stands_out=True)


def _worst_phase(trace: Trace) -> float:
    log_ratios = np.log((trace.engine + FLOOR) / (trace.control + FLOOR))
    return max(float(log_ratios[mask].mean()) for mask in (trace.decoding, ~trace.decoding) if mask.any())


def with_differences(context: CaseContext, findings: Sequence[Finding]) -> list[Finding]:
    """The findings. If the numbers have failed, the first such failure also says where the checkpoints differ."""
    findings = list(findings)
    for place, finding in enumerate(findings):
        if finding.outcome == "failed" and finding.gate in _ON_NUMBERS:
            context.check.suspects = context.check.suspects or []
            context.check.differences = differences(context)
            if context.check.differences:
                line = f"  files: {first_and_more(context.check.differences)}"
                findings[place] = replace(finding, summary=f"{finding.summary}\n{line}")
            break
    return findings
