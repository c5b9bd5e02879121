"""Turns a run's results into questions for the reference, and the answers into distances."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from enginegate.contract import BLOCK_TOKENS, Answer, Floats, Output, Query
from enginegate.gates.run import Sample
from enginegate.gates.traces import Trace, distance


@dataclass(frozen=True)
class Scored:
    """One output, with the engine's log-probabilities at every position that it scored."""

    sample: Sample
    beam: int
    output: Output
    query: Query
    logprobs: Floats

    def distance(self, reference: Answer) -> Floats:
        return distance(self.logprobs, reference.logprobs)

    def trace(self, reference: Answer, controls: Sequence[Answer]) -> Trace:
        request, completion = self.sample.request, self.sample.completion
        positions = np.arange(len(self.query.tokens) - len(self.logprobs), len(self.query.tokens)) + 1
        return Trace(
            name=self.sample.name + (f" beam {self.beam}" if request.beams > 1 else ""),
            probe=self.sample.probe,
            unit=(completion.prompt_tokens[:BLOCK_TOKENS], request.adapter),
            batch=self.sample.batch,
            adapter=request.adapter.name if request.adapter else None,
            reused=completion.reused_tokens > 0,
            beams=request.beams > 1,
            positions=positions,
            decoding=positions > len(completion.prompt_tokens),
            engine=self.distance(reference),
            control=np.max([distance(control.logprobs, reference.logprobs) for control in controls], axis=0),
        )


def scored_outputs(samples: Sequence[Sample]) -> list[Scored]:
    scored = []
    for sample in samples:
        completion = sample.completion
        for beam, output in enumerate(completion.outputs):
            parts = [completion.prompt_scores] if completion.prompt_scores and beam == 0 else []
            parts.append(output.scores)
            ids = np.concatenate([part.ids for part in parts])
            query = Query(completion.prompt_tokens + output.tokens[:-1], ids, sample.request.adapter)
            scored.append(Scored(sample, beam, output, query, np.concatenate([part.logprobs for part in parts])))
    return scored
