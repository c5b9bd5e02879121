"""Turns an engine's scored outputs into the observations from which the direction of its error is told."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from enginegate.artifacts.model_files import adapter_config
from enginegate.contract import BLOCK_TOKENS, TOP_LOGPROBS, Scorer, Scores
from enginegate.directions import Kind, Observation, Slopes
from enginegate.gates.probing import Sample
from enginegate.harness.context import CaseContext
from enginegate.harness.remote import reference_worker
from enginegate.harness.scoring import Scored, scored_outputs

LONGEST = 512
"""A longer sequence costs as much as many short ones, and still counts as one."""
FEWEST_COLUMNS = 2
"""Errors are centred at each position, which leaves nothing of a single score."""
_KV_SCALES: tuple[Kind, ...] = ("key scale", "value scale")


@dataclass(frozen=True)
class Observer:
    """Sets an engine's scores against one reference and its control."""

    context: CaseContext
    exact: Scorer
    control: Scorer

    def observe(self, scored: Sequence[Scored]) -> list[Observation] | None:
        """None if the control overflows. Its answers are mostly remembered from the other gates.

        The control's likeliest tokens are its own. To be among the likeliest, a token tends to need a lucky error, and
        the control must show that bias too.
        """
        answers = self.context.compute(reference_worker.score, self.control, [item.query for item in scored])
        columns = slice(1, 1 + min(TOP_LOGPROBS, *(item.logprobs.shape[1] - 1 for item in scored)))
        observations = []
        for item, answer in zip(scored, answers, strict=True):
            assert answer.likeliest is not None
            own = slice(columns.stop - 1)
            control = Scores(answer.likeliest.ids[:, own], answer.likeliest.logprobs[:, own])
            if not np.isfinite(control.logprobs).all():
                return None
            observation = Observation(
                tokens=item.query.tokens,
                prompt_length=len(item.sample.completion.prompt_tokens),
                adapter=item.query.adapter,
                engine=Scores(item.query.ids[:, columns], item.logprobs[:, columns]),
                control=control,
            )
            observations.append(observation)
        return observations

    def usable(self, samples: Sequence[Sample]) -> list[Scored]:
        return [item for item in scored_outputs(samples) if self.can_use(item, LONGEST)]

    def can_use(self, item: Scored, longest: int) -> bool:
        """Whether a direction can be told from this output."""
        query = item.query
        if len(query.tokens) > longest or query.ids.shape[1] <= FEWEST_COLUMNS:
            return False
        if query.adapter and adapter_config(query.adapter.path).get("peft_type") == "PROMPT_TUNING":
            return False  # its virtual tokens shift every position
        ids = np.concatenate([query.tokens, query.ids[:, 1:].ravel()])
        return bool(ids.min() >= 0 and ids.max() < self.context.facts.vocab and np.isfinite(item.logprobs).all())

    def slopes(self, observations: Sequence[Observation], fine: bool) -> Slopes:
        """With no quantized cache there are no KV scales, and their directions would only repeat two others."""
        left_out = () if self.control.kv_cache else _KV_SCALES
        return self.context.compute(reference_worker.slopes, self.exact, observations, fine, left_out)


def unit_of(observation: Observation) -> Hashable:
    """Sequences that start alike share their errors, so they count as one."""
    return observation.tokens[: min(BLOCK_TOKENS, observation.prompt_length)], observation.adapter
