"""What must hold exactly of every result: its tokens, lengths, text and finish reason."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from enginegate.contract import TOP_LOGPROBS, Output, Request, Scores, Tokens
from enginegate.gates.probing import Sample
from enginegate.gates.verdict import Finding

SCORE_TOLERANCE = 1e-3


def judge_form(samples: Sequence[Sample], full_scores: bool = True) -> Finding:
    """Refused, empty, misaligned or non-finite results, which no other gate could read."""
    problems = [f"{sample.name}: {problem}" for sample in samples for problem in _malformed(sample, full_scores)]
    return Finding.of("outputs", problems if samples else ["no request was sent"], f"{len(samples)} results are whole")


def _malformed(sample: Sample, full_scores: bool) -> Iterator[str]:
    request, completion = sample.request, sample.completion
    if completion.error:
        yield f"the engine refused it: {completion.error}"
        return
    if len(completion.outputs) != request.beams:
        yield f"{len(completion.outputs)} outputs for {request.beams} beams"
    if not completion.prompt_tokens or not all(output.tokens for output in completion.outputs):
        yield "the output is empty"
        return
    for output in completion.outputs:
        if full_scores and (output.scores is None or output.cumulative_logprob is None):
            yield "no log-probabilities came back, although the engine does not lack full scores"
        elif output.scores is not None:
            yield from _bad_scores(output.scores, output.tokens, full_scores)
    if request.score_prompt:
        yield from _bad_scores(completion.prompt_scores, completion.prompt_tokens[1:], full_scores)


def _bad_scores(scores: Scores | None, tokens: Tokens, full: bool) -> Iterator[str]:
    if scores is None or scores.ids.shape != scores.logprobs.shape or tuple(scores.ids[:, :1].flat) != tokens:
        yield "the log-probabilities do not line up with the tokens"
    elif full and scores.ids.shape[1] <= TOP_LOGPROBS:
        yield f"only {scores.ids.shape[1] - 1} of the {TOP_LOGPROBS} likeliest tokens were reported"
    elif not np.isfinite(scores.logprobs).all():
        yield "the log-probabilities hold NaN or infinity"


def texts_needed(samples: Sequence[Sample]) -> list[Tokens]:
    """The token sequences that `judge_stopping` needs the reference to decode."""
    outputs = [output for sample in samples for output in sample.completion.outputs]
    return list({tokens for output in outputs for tokens in (output.tokens, output.tokens[:-1])})


def judge_prompts(samples: Sequence[Sample], expected: Sequence[Tokens]) -> Finding:
    problems = []
    for sample, tokens in zip(samples, expected, strict=True):
        if (got := sample.completion.prompt_tokens) != tokens:
            at = next(
                (n for n, (a, b) in enumerate(zip(got, tokens, strict=False)) if a != b),
                min(len(got), len(tokens)),
            )
            problems.append(
                f"{sample.name}: from prompt token {at} the engine read {list(got[at : at + 5])} "
                f"where the reference's tokenizer gives {list(tokens[at : at + 5])}"
            )
    return Finding.of("tokenizer", problems, "prompts became the reference's tokens")


def judge_stopping(samples: Sequence[Sample], end_tokens: Tokens, texts: Mapping[Tokens, str]) -> Finding:
    problems = [
        f"{sample.name}: {problem}"
        for sample in samples
        for output in sample.completion.outputs
        if (problem := _wrong_ending(sample.request, output, end_tokens, texts))
    ]
    return Finding.of("stopping", problems, "lengths, texts and finish reasons are as requested")


def _wrong_ending(request: Request, output: Output, end_tokens: Tokens, texts: Mapping[Tokens, str]) -> str | None:
    tokens = output.tokens
    stop_tokens = request.stop_tokens + (() if request.ignore_eos else end_tokens)
    if len(tokens) > request.max_tokens:
        return f"{len(tokens)} tokens where at most {request.max_tokens} were asked for"
    if passed := [token for token in tokens[:-1] if token in stop_tokens]:
        return f"generation went on after the end token {passed[0]}"
    if passed_text := [stop for stop in request.stop if stop in texts[tokens[:-1]]]:
        return f"generation went on after the stop string {passed_text[0]!r}"

    ended = tokens[-1] in stop_tokens
    text = texts[tokens[:-1] if ended else tokens]
    cuts = [text.index(stop) for stop in request.stop if stop in text]
    # A guide ends the output when its pattern is complete.
    stopped = ended or bool(cuts) or (request.guide is not None and output.finish_reason == "stop")
    if not stopped and len(tokens) < request.max_tokens:
        return f"cut short at {len(tokens)} of {request.max_tokens} tokens"
    if output.finish_reason != (reason := "stop" if stopped else "length"):
        return f"the finish reason is '{output.finish_reason}', not '{reason}'"
    text = text[: min(cuts, default=len(text))]
    if output.text == text:
        return None
    if text and output.text.endswith(text):
        return f"the text has {output.text.removesuffix(text)[:60]!r} before what its tokens spell"
    alike = 0
    while output.text[alike : alike + 1] == text[alike : alike + 1]:
        alike += 1
    start = max(0, alike - 30)
    shown = slice(start, start + 60)
    where = f"from character {start}, " if start else ""
    return f"{where}the text is {output.text[shown]!r}, but its tokens spell {text[shown]!r}"


def judge_beams(samples: Sequence[Sample]) -> Finding:
    problems = []
    for sample in samples:
        outputs = sample.completion.outputs
        totals = [output.cumulative_logprob for output in outputs if output.cumulative_logprob is not None]
        if len({output.tokens for output in outputs}) < len(outputs):
            problems.append(f"{sample.name}: two beams are the same")
        if totals != sorted(totals, reverse=True):
            problems.append(f"{sample.name}: the beams are not in order of score")
        for beam, output in enumerate(outputs):
            if output.scores is None or output.cumulative_logprob is None:
                continue
            total = output.scores.logprobs[:, 0].sum()
            if not abs(total - output.cumulative_logprob) <= SCORE_TOLERANCE * len(output.tokens):
                problems.append(
                    f"{sample.name}: beam {beam} scores {output.cumulative_logprob:.3f}; its tokens sum to {total:.3f}"
                )
    every = [output for sample in samples for output in sample.completion.outputs]
    summary = "beams are distinct"
    if all(output.cumulative_logprob is not None for output in every):
        summed = all(output.scores for output in every)
        summary += ", in order, and scored as the sum of their tokens" if summed else " and in order"
    return Finding.of("beams", problems, summary)
