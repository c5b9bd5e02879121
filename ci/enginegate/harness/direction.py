"""The direction check, which pools the scores of a case's probes, and sends more text while its verdict is open."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from enginegate.directions import Observation, Slopes
from enginegate.errors import Unsupported
from enginegate.gates import direction, fidelity, outputs, probes
from enginegate.gates.direction import Lean
from enginegate.gates.probing import Probe, Run, Sample
from enginegate.gates.verdict import Finding
from enginegate.harness import claims, suspects
from enginegate.harness.context import CaseContext
from enginegate.harness.engine import EngineHandle
from enginegate.harness.observing import FEWEST_COLUMNS, Observer, unit_of
from enginegate.harness.scoring import NO_EXPORT, Scorers
from enginegate.launch.blame import OurLimit

MORE_TEXT = [probes.more_text(number) for number in range(1, direction.LOOKS)]
"""One probe for each look after the first."""
_MOST_OF_ONE_PROBE = 48
"""A nightly batch has hundreds of requests, and would only make the first look slow."""
_SCORE_TO_NAME = 14.0
"""The search for a suspect takes as many of the tokens as would give the strongest direction this score."""
CANNOT_TELL = "the direction gate cannot tell a wrong block from"


def run_once(engine: EngineHandle, *chosen: Probe) -> Run:
    """Send a standard check's probes, and keep the run for the direction check."""
    run = engine.run(*chosen)
    engine.context.pooled[tuple(probe.name for probe in chosen)] = run
    return run


def pool(engine: EngineHandle) -> Run:
    """What the standard probes got from the case's engine. Those that no check has sent yet are sent now."""
    context = engine.context
    pooled = Run(engine.settings, profile=engine.profile(), judged=True)
    _require_a_checkpoint(context, pooled)
    groups = [[probe()] for probe in (probes.ragged_batch, *probes.TRIGGERS)]
    if adapters := context.artifacts.adapters:
        groups.append([probes.mixed_adapters(adapters), probes.evicted_adapters(adapters)])
    for group in groups:
        run = context.pooled.get(tuple(probe.name for probe in group))
        # The check that sent a probe has reported its malformed answers.
        samples = _whole(run.samples, pooled) if run else send(engine, *group)
        kept = samples[:_MOST_OF_ONE_PROBE]
        pooled.samples += kept
        if _malformed(kept, pooled):
            break
        if not _has_scores(pooled.samples):
            raise Unsupported(f"{CANNOT_TELL} rounding, since the engine gives too few log-probabilities")
    return pooled


def send(engine: EngineHandle, *chosen: Probe) -> list[Sample]:
    """Send probes for the direction gate alone. An engine that cannot serve them adds nothing."""
    try:
        run = engine.run(*chosen)
    except Unsupported:
        return []
    run.judged = True
    return run.samples


def judge(context: CaseContext, run: Run, more: Callable[[Probe], Sequence[Sample]]) -> Finding:
    """The gate's finding on a pooled run. `more` gives the samples of a probe that the run does not hold."""
    scorers = Scorers(context, run)
    observer = Observer(context, scorers.exact, scorers.control)
    later = {probe.name for probe in MORE_TEXT}
    samples: Sequence[Sample] = [sample for sample in run.samples if sample.probe not in later]
    observations: list[Observation] = []
    units: list[Hashable] = []
    slopes: Slopes | None = None
    leans: list[Lean] = []
    for probe in (*MORE_TEXT, None):
        if malformed := _malformed(samples, run):
            return malformed
        if scored := observer.usable(samples):
            new = observer.observe(scored)
            if new is None:
                return Finding(direction.GATE, "inconclusive", fidelity.OVERFLOW)
            observations += new
            units += map(unit_of, new)
            found = _slopes(observer, new)
            slopes = slopes.joined(found) if slopes else found
            leans = direction.leans_of(slopes, units)
        if probe is None or not direction.is_open(leans):
            break
        samples = [sample for sample in run.samples if sample.probe == probe.name] or more(probe)

    finding = direction.judge_direction(leans, len(set(units)))
    if finding.outcome == "inconclusive":
        # The other checks' passes stand. If they left something to this one, `lacking_direction` withholds the verdict.
        raise Unsupported(f"{CANNOT_TELL} rounding, since {finding.summary}")
    context.check.judged.add(claims.DIRECTION)
    blocks = [(lean.knob, lean.share) for lean in leans if lean.is_one_block]
    context.check.by_layer = direction.plot_of(blocks, "limit")
    if slopes is None or finding.outcome != "failed":
        return finding
    return _with_suspects(finding, observer, observations, slopes, leans)


def _slopes(observer: Observer, observations: Sequence[Observation]) -> Slopes:
    """A model whose code gives no gradients can still be judged by every other check."""
    try:
        slopes = observer.slopes(observations, fine=False)
    except OurLimit as error:
        raise Unsupported(f"{CANNOT_TELL} rounding, since it got no gradients of this model.\n{error}") from None
    if not (np.isfinite(slopes.engine).all() and np.isfinite(slopes.information).all()):
        raise Unsupported(f"{CANNOT_TELL} rounding, since this model's gradients are not all finite")
    if all(one.knob.layer is None for one in slopes.directions):
        raise Unsupported(f"{CANNOT_TELL} rounding, since it knows none of this model's blocks")
    return slopes


def _with_suspects(
    finding: Finding, observer: Observer, observations: Sequence[Observation], slopes: Slopes, leans: Sequence[Lean]
) -> Finding:
    """A score grows with the root of the number of tokens, so a strong one leaves most of them to spare."""
    share = (_SCORE_TO_NAME / max(lean.score for lean in leans)) ** 2
    tokens = share * sum(len(observation.tokens) for observation in observations)
    stands_out = slopes.noise_ratio > fidelity.MARGIN
    if stands_out:
        order = [-ratio for ratio in slopes.log_ratios]
    else:  # those with the most scores for their cost
        order = [len(observation.tokens) / len(observation.engine.ids) for observation in observations]
    chosen = suspects.first_by(observations, order, 0 if stands_out else tokens)
    return suspects.with_suspects(finding, observer, chosen, stands_out, always=True)


def _require_a_checkpoint(context: CaseContext, run: Run) -> None:
    if Scorers(context, run).opaque:
        raise Unsupported(f"{CANNOT_TELL} the work of the quantizer, since {NO_EXPORT}")


def _whole(samples: Sequence[Sample], run: Run) -> list[Sample]:
    return [sample for sample in samples if not _malformed([sample], run)]


def _malformed(samples: Sequence[Sample], run: Run) -> Finding | None:
    form = outputs.judge_form(samples, run.full_scores)
    return form if samples and form.outcome != "passed" else None


def _has_scores(samples: Sequence[Sample]) -> bool:
    scores = [output.scores for sample in samples for output in sample.completion.outputs]
    return any(one is not None and one.ids.shape[1] > FEWEST_COLUMNS for one in scores)
