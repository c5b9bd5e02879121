"""The ways to ask for output: streams, logits, statistics, processors, guides and adapters."""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginegate.contract import Completion, Guide, Iteration, Output, Scores, Tokens
from enginegate.gates import probes
from enginegate.gates.verdict import Finding, Verdict
from enginegate.harness.engine import EngineHandle
from enginegate.harness.remote import engine_worker
from enginegate.runtime.common import completions_of, conclude, differ, judged, send, short_requests, tokens_of

_LOGIT_TOLERANCE = 1e-3
_MOST_PIECES = 100
"""A stream that never ends is cut off here."""
_HOST_ADAPTERS = 8
_FREE_TOKENS = 6
"""How many tokens a guided output may choose before `WrapUp` steers it."""
_SCHEMA = {
    "type": "object",
    "properties": {"size": {"type": "integer", "minimum": 1, "maximum": 99}, "colour": {"enum": ["red", "blue"]}},
    "required": ["size", "colour"],
    "additionalProperties": False,
}
_REGEX = r"[A-Z]{2}-[0-9]{3}"
_GRAMMAR = 'root ::= "(" digit ("+" | "*") digit ")"\ndigit ::= [0-9]'
_CLOSERS = ('"', "}", "]", ":", "0", ",")


def async_and_streaming(engine: EngineHandle) -> Verdict:
    """Asynchronous and streamed requests give what plain ones do, and really are asynchronous and streamed."""
    engine = engine.able_to("async")
    requests = short_requests(engine, 3, 12)
    problems = []
    run = send(engine, "generate", requests[:1])
    whole = completions_of(run) + [engine.generate([request])[0] for request in requests[1:]]
    if all(engine.call(engine_worker.submit, requests)[0]):
        problems.append("every asynchronous request had finished before it was handed back")
    if differ(engine, whole, engine.call(engine_worker.collect)[0]):
        problems.append("asynchronous requests gave other tokens than the same requests generated one by one")

    engine.call(engine_worker.open_stream, requests[0])
    pieces = list(itertools.islice(iter(lambda: engine.call(engine_worker.next_piece)[0], None), _MOST_PIECES))
    if len(pieces) < 2:
        problems.append(f"the stream came in {len(pieces)} piece")
    tokens = tuple(token for piece in pieces for token in piece.tokens)
    text = "".join(piece.text for piece in pieces)
    if differ(engine, whole[:1], [Completion(outputs=(Output(tokens, text, "length", None, None),))]):
        problems.append("the streamed tokens do not add up to the whole output")
    elif tokens == tokens_of(whole)[0] and text != whole[0].outputs[0].text:
        problems.append(f"the streamed text {text!r} is not the whole output's {whole[0].outputs[0].text!r}")
    summary = f"{len(requests)} asynchronous results and a stream of {len(pieces)} pieces equal the plain ones"
    return conclude(engine, "async and streaming", problems, summary, *judged(engine, run))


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
    context = completion.context_logits
    output = next(iter(completion.outputs), None)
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
        return engine.call(engine_worker.iterations)[0]

    requests = short_requests(engine, 3)
    problems = []
    spare = engine.profile().lookahead * len(requests)
    drain()
    prompts = [done.prompt_tokens for done in engine.generate(requests)]
    expected = (sum(map(len, prompts)), sum(request.max_tokens - 1 for request in requests))
    synchronous = drain()
    engine.call(engine_worker.submit, requests)
    engine.call(engine_worker.collect)
    asynchronous = drain()
    for name, steps in (("synchronous", synchronous), ("asynchronous", asynchronous)):
        counted = (sum(step.prefill_tokens for step in steps), sum(step.decoding_requests for step in steps))
        if counted[0] != expected[0] or not expected[1] <= counted[1] <= expected[1] + spare:
            problems.append(f"{name}: {counted} prefilled and decoded tokens were counted, not {expected}")
    numbers = [step.number for step in synchronous + asynchronous]
    if numbers != sorted(set(numbers)) or drain():
        problems.append("iterations are repeated or out of order")
    return conclude(engine, "iteration statistics", problems, f"{len(numbers)} iterations account for every token")


@dataclass(frozen=True)
class Dictate:
    """Forces one token at each step."""

    tokens: Tokens

    def __call__(self, generated: Sequence[int], logits: Any) -> None:
        logits[self.tokens[len(generated)]] += 1e4


@dataclass(frozen=True)
class WrapUp:
    """After a few free tokens, prefers those that close a JSON value, which a weak model may never do by itself."""

    closers: Tokens

    def __call__(self, generated: Sequence[int], logits: Any) -> None:
        if len(generated) < _FREE_TOKENS:
            return
        for place, token in enumerate(reversed(self.closers)):
            logits[token] += 1e3 * (place + 1)


def logits_processor(engine: EngineHandle) -> Verdict:
    """A processor decides its own request's tokens, and not its neighbour's."""
    engine = engine.able_to("processors")
    steered, neighbour = short_requests(engine, 2)
    wanted = engine.context.facts.passages[-1][: steered.max_tokens]
    before = engine.generate([steered, neighbour])
    run = send(engine, "logits processor", [replace(steered, processor=Dictate(wanted)), neighbour])
    after = tokens_of(completions_of(run))
    problems = []
    if after[0] != wanted:
        problems.append(f"the processor forced {wanted}, but the output is {after[0]}")
    if differ(engine, before[1:], completions_of(run)[1:]):
        problems.append("the processor changed another request's output")
    findings = judged(engine, run)
    if tokens_of(before)[0] == wanted:
        findings.append(_nothing_shown("logits processor", "the model says the same with no processor"))
    return conclude(engine, "logits processor", problems, "it steered its own request alone", *findings)


def _nothing_shown(gate: str, why: str) -> Finding:
    return Finding(gate, "inconclusive", f"{why}, so nothing was shown")


def guided_decoding(engine: EngineHandle) -> Verdict:
    """Output obeys JSON, a schema, a regex and a grammar, as plain Python judges it; unguided output obeys none."""
    engine = engine.able_to("guides", "processors")
    guides: dict[Guide, Callable[[str], object]] = {
        Guide("json"): lambda text: _json_object(text) is not None,
        Guide("schema", json.dumps(_SCHEMA)): _fits_schema,
        Guide("regex", _REGEX): lambda text: re.fullmatch(_REGEX, text),
        Guide("grammar", _GRAMMAR): lambda text: re.fullmatch(r"\([0-9][+*][0-9]\)", text),
    }
    # A letter goes first because some tokenizers mark the start of a text.
    closers = tuple(tokens[-1] for tokens in engine.context.encode([f"a{closer}" for closer in _CLOSERS]))
    (plain,) = short_requests(engine, 1, 48, processor=WrapUp(closers))
    run = send(
        engine, "guided decoding", [replace(plain, max_tokens=12), *(replace(plain, guide=guide) for guide in guides)]
    )
    unguided, *texts = (done.outputs[0].text if done.outputs else str(done.error) for done in completions_of(run))
    problems = []
    findings = judged(engine, run)
    for (guide, obeys), text in zip(guides.items(), texts, strict=True):
        if not obeys(text):
            problems.append(f"{text!r} does not obey the {guide.kind} guide")
        elif obeys(unguided):
            findings.append(_nothing_shown("guided decoding", f"unguided output obeys the {guide.kind} guide too"))
    return conclude(engine, "guided decoding", problems, f"obeyed: {texts}", *findings)


def _json_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _fits_schema(text: str) -> bool:
    value = _json_object(text) or {}
    return set(value) == {"size", "colour"} and value["size"] in range(1, 100) and value["colour"] in ("red", "blue")


def one_adapter(engine: EngineHandle) -> Verdict:
    """One adapter is right by itself."""
    adapter = engine.context.artifacts.synthetic_adapters(_HOST_ADAPTERS)[0]
    requests = short_requests(engine, 3, adapter=adapter, score_prompt=True)
    run = send(engine.variant(lora=_HOST_ADAPTERS), "one adapter", requests)
    return engine.context.conclude(judged(engine, run))


def several_adapters(engine: EngineHandle) -> Verdict:
    """Several adapters are right in one batch, beside the base model."""
    adapters = engine.context.artifacts.synthetic_adapters(_HOST_ADAPTERS)
    run = engine.variant(lora=_HOST_ADAPTERS).run(probes.mixed_adapters(adapters))
    return engine.context.conclude(judged(engine, run))


def more_adapters_than_slots(engine: EngineHandle) -> Verdict:
    """Eight adapters take turns in one slot, and the first is right again when it comes back."""
    adapters = engine.context.artifacts.synthetic_adapters(_HOST_ADAPTERS)
    run = engine.variant(lora=_HOST_ADAPTERS, adapter_slots=1).run(probes.evicted_adapters(adapters))
    if run.profile.evidence is not None:
        summary = "one slot was asked for; this engine does not count its loads"
        return conclude(engine, "adapter slots", [], summary, *judged(engine, run))
    problems = [
        f"rank {rank.rank} holds {rank.adapters_held} adapters after {rank.adapter_loads} loads"
        for rank in run.ranks
        if rank.adapters_held != 1 or rank.adapter_loads <= len(adapters)
    ]
    return conclude(
        engine, "adapter slots", problems, f"{run.ranks[0].adapter_loads} loads into one slot", *judged(engine, run)
    )


def prompt_tuning(engine: EngineHandle) -> Verdict:
    """A prompt-tuning adapter is right beside a plain request. Block reuse is off, as TensorRT-LLM requires."""
    tuned = short_requests(engine, 3, adapter=engine.context.artifacts.prompt_adapter(), score_prompt=True)
    able = engine.variant(block_reuse=False).able_to("prompt tuning")
    run = send(able, "prompt tuning", tuned + short_requests(engine, 1))
    return engine.context.conclude(judged(engine, run))
