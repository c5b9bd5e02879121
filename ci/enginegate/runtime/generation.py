"""The ways to ask for output, and what comes with it."""

import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from enginegate.contract import Completion, Iteration, Output, Scores
from enginegate.gates.verdict import Verdict
from enginegate.harness.engine import EngineHandle
from enginegate.runtime.common import completions_of, conclude, differ, judged, send, short_requests, tokens_of

_LOGIT_TOLERANCE = 1e-3


def async_and_streaming(engine: EngineHandle) -> Verdict:
    """Asynchronous and streamed requests give what plain ones do, and really are asynchronous and streamed."""
    engine, requests, problems = engine.able_to("async"), short_requests(engine, 3, 12), []
    runs = [send(engine, "generate", [request]) for request in requests]
    whole = [completions_of(run)[0] for run in runs]
    if all(engine.call("submit", requests)[0]):
        problems.append("every asynchronous request had finished before it was handed back")
    if differ(engine, whole, engine.call("collect")[0]):
        problems.append("asynchronous requests gave other tokens than the same requests generated one by one")

    engine.call("open_stream", requests[0])
    pieces = list(itertools.islice(iter(lambda: engine.call("next_piece")[0], None), 100))
    if len(pieces) < 2:
        problems.append(f"the stream came in {len(pieces)} piece")
    tokens, text = sum((piece.tokens for piece in pieces), ()), "".join(piece.text for piece in pieces)
    if differ(engine, whole[:1], [Completion(outputs=(Output(tokens, text, "length", None, None),))]):
        problems.append("the streamed tokens do not add up to the whole output")
    elif tokens == tokens_of(whole)[0] and text != whole[0].outputs[0].text:
        problems.append(f"the streamed text {text!r} is not the whole output's {whole[0].outputs[0].text!r}")
    summary = f"{len(requests)} asynchronous results and a stream of {len(pieces)} pieces equal the plain ones"
    return conclude(engine, "async and streaming", problems, summary, *judged(engine, runs[0]))


def logits(engine: EngineHandle) -> Verdict:
    """Context and generation logits have the right shape, and row by row are what the reference then judges."""
    engine = engine.able_to("logits")
    run = send(engine, "logits", short_requests(engine, 3, score_prompt=True, return_logits=True))
    vocab = engine.context.facts.vocab
    problems = [
        f"{sample.name}: {problem}" for sample in run.samples for problem in _bad_logits(sample.completion, vocab)
    ]
    return conclude(engine, "logits", problems, "shaped, aligned and valued as the scores are", *judged(engine, run))


def _bad_logits(completion: Completion, vocab: int) -> Iterator[str]:
    context, output = completion.context_logits, next(iter(completion.outputs), None)
    if context is None or output is None or output.logits is None or completion.prompt_scores is None:
        yield "no logits came back"
    elif (context.shape, output.logits.shape) != ((len(completion.prompt_tokens), vocab), (len(output.tokens), vocab)):
        lengths = f"{len(completion.prompt_tokens)} + {len(output.tokens)}"
        yield f"shapes {context.shape} and {output.logits.shape} for {lengths} tokens"
    elif not _agree(context[:-1], completion.prompt_scores):
        yield "context row i does not score prompt token i + 1"
    elif output.scores is None or not _agree(output.logits, output.scores):
        yield "generation row j does not score generated token j"
    elif not np.allclose(context[-1], output.logits[0], atol=_LOGIT_TOLERANCE):
        yield "the last context row is not the first generation row"


def _agree(rows: NDArray[np.float32], scores: Scores) -> bool:
    logprobs = rows - np.logaddexp.reduce(rows.astype(np.float64), axis=1, keepdims=True)
    return np.allclose(np.take_along_axis(logprobs, scores.ids, axis=1), scores.logprobs, atol=_LOGIT_TOLERANCE)


def iteration_statistics(engine: EngineHandle) -> Verdict:
    """The statistics account for every token of synchronous and of asynchronous requests, once."""
    # A prefix that came from the cache would not be counted.
    engine = engine.variant(block_reuse=False).able_to("statistics", "async")

    def drain() -> list[Iteration]:
        steps: list[Iteration] = engine.call("invoke", "iterations")[0]
        return steps

    requests, problems = short_requests(engine, 3), []
    spare = engine.profile().lookahead * len(requests)
    drain()
    prompts = [done.prompt_tokens for done in engine.generate(requests)]
    expected = (sum(map(len, prompts)), sum(request.max_tokens - 1 for request in requests))
    synchronous = drain()
    engine.call("submit", requests)
    engine.call("collect")
    asynchronous = drain()
    for name, steps in (("synchronous", synchronous), ("asynchronous", asynchronous)):
        counted = (sum(step.prefill_tokens for step in steps), sum(step.decoding_requests for step in steps))
        if counted[0] != expected[0] or not expected[1] <= counted[1] <= expected[1] + spare:
            problems.append(f"{name}: {counted} prefilled and decoded tokens were counted, not {expected}")
    numbers = [step.number for step in synchronous + asynchronous]
    if numbers != sorted(set(numbers)) or drain():
        problems.append("iterations are repeated or out of order")
    return conclude(engine, "iteration statistics", problems, f"{len(numbers)} iterations account for every token")
