"""Requests that pull the triggers of known kinds of defect. Each is sized when it meets an engine."""

from collections.abc import Sequence
from dataclasses import replace

from enginegate.contract import BLOCK_TOKENS, Adapter, Chat, Prompt, Request, Sampling
from enginegate.gates.probing import Probe, ProbeContext, Sample

FORCED = 100.0
"""A logit bias that leaves the engine no choice."""
_LONGEST_SCORED_PROMPT = 2048
_AWKWARD_TEXT = (
    "  Two spaces,\ta tab and\n\nblank lines; it's 3.14159 or 1,000,000. ",
    "Crème brûlée, 東京, مرحبا, 👩\u200d🔬 and e\u0301",
)


def ragged_batch() -> Probe:
    """Unequal prompts that end at different steps, around a cache block's edge; then two of them alone."""

    def script(bench: ProbeContext) -> None:
        lengths = (3, 12, BLOCK_TOKENS - 1, BLOCK_TOKENS, BLOCK_TOKENS + 1, 2 * BLOCK_TOKENS + 5)
        requests = [bench.request(length, 20 - 2 * n, score_prompt=True) for n, length in enumerate(lengths)]
        bench.send(*requests)
        for request in requests[1:3]:
            bench.send(replace(request, max_tokens=10))

    return Probe("ragged batch", script)


def large_batch() -> Probe:
    """One request more than the engine takes at once."""

    def script(bench: ProbeContext) -> None:
        size = min(bench.settings.max_batch_size + 1, bench.budget.batch)
        if size <= bench.settings.max_batch_size:
            bench.unreached(f"the batch limit of {bench.settings.max_batch_size}")
        # Long enough for attention to matter: over a handful of tokens it rests on the first.
        bench.send(*(bench.request(20 + row % 11, 10) for row in range(size)))

    return Probe("large batch", script)


def long_prompts() -> Probe:
    """Both sides of the attention window, the prefill chunk and the RoPE limit; then the longest affordable."""

    def script(bench: ProbeContext) -> None:
        def request(length: int) -> Request:
            return bench.request(length, 12, score_prompt=length <= _LONGEST_SCORED_PROMPT)

        most = min(bench.max_prompt, bench.max_length - 12)
        longest = min(bench.budget.prompt, most)
        reached = longest + 12
        boundaries = {
            "the attention window": bench.facts.window,
            "the prefill chunk": bench.settings.prefill_chunk,
            "the RoPE limit": bench.facts.rope_limit,
            # The ragged batch has the edge of a block of the usual size.
            "a cache block's edge": bench.block_tokens if bench.block_tokens > BLOCK_TOKENS else None,
        } | {f"the model's own limit {n}": edge for n, edge in enumerate(bench.facts.other_edges, start=1)}
        for name, edge in boundaries.items():
            if edge and edge + 8 <= min(bench.budget.boundary, most):
                # The first crosses the edge while decoding, the second while prefilling.
                bench.send(request(max(2, edge - 6)), request(edge + 8))
                reached = max(reached, edge + 20)
            elif edge and edge < bench.facts.max_positions:
                bench.unreached(f"{name} at {edge}")
        if reached < bench.facts.max_positions:
            bench.unreached(f"positions from {reached} to {bench.facts.max_positions}")
        bench.send(request(longest), request(5))

    return Probe("long prompts", script)


def long_decode() -> Probe:
    """Many steps from a short prompt, and from one that reaches position 256 halfway. Sampling stops it looping."""

    def script(bench: ProbeContext) -> None:
        steps, limit = bench.budget.decode, bench.facts.rope_limit or 0
        length = max(16, 256 - steps // 2)
        length = limit + 1 if length <= limit < length + steps else length
        sampling = bench.or_greedy(Sampling(temperature=1.0, top_k=8, seed=bench.random.randrange(2**31)))
        requests = [bench.request(6, steps, sampling=sampling), bench.request(length, steps, sampling=sampling)]
        bench.send(*requests)
        if sampling.temperature:
            bench.again_greedily(steps, *requests)

    return Probe("long decode", script)


def shared_prefixes() -> Probe:
    """A prompt; then the same again, in a batch with one that shares a single block and one that shares nothing."""

    def script(bench: ProbeContext) -> None:
        block = bench.block_tokens
        has_room = bench.max_length >= 2 * block
        if not has_room:
            bench.unreached(f"prefix reuse, which needs a context of {2 * block} tokens")
        first = bench.prompt(2 * block + 6)
        # An unrelated prompt in between is what a cache that mixes up its blocks would hand back.
        bench.send(Request(first, 2), Request(bench.prompt(block + 2), 2))
        partly = first[: block + 9] + bench.text(7)
        bench.send(Request(first, 14), Request(partly, 14), bench.request(10, 14), shares_prefix=has_room)

    return Probe("shared prefixes", script)


def beams() -> Probe:
    """Beam search at the engine's full width; then with a stop token that ends some beams early, and across a block."""

    def script(bench: ProbeContext) -> None:
        request = bench.request(9, 10, beams=bench.settings.beams)
        (found,) = bench.send(request)
        if found.outputs:
            bench.send(
                replace(request, max_tokens=7, stop_tokens=found.outputs[0].tokens[2:3]),
                bench.request(BLOCK_TOKENS - 3, 6, beams=bench.settings.beams),
            )

    return Probe("beams", script)


def sampling_settings() -> Probe:
    """Temperatures, top-k, top-p and penalties mixed in one batch; then a small batch twice, for its seeds."""

    def script(bench: ProbeContext) -> None:
        def seeded(sampling: Sampling) -> Sampling:
            return replace(sampling, seed=bench.random.randrange(2**31))

        cold, hot = Sampling(temperature=0.3, top_k=16), Sampling(temperature=3.0, top_k=16)
        mixed = [
            *[cold, hot] * 4,
            Sampling(temperature=2.0, top_k=3),
            *[Sampling(temperature=1.0, top_p=0.4)] * 2,
            Sampling(repetition_penalty=1.8),
            Sampling(repetition_penalty=0.5),
            Sampling(),
        ]
        bench.send(*(bench.request(24 if s.repetition_penalty != 1 else 5, 24, sampling=seeded(s)) for s in mixed))
        prompt = bench.prompt(min(5, bench.longest_seeded_prompt))
        twins = [Request(prompt, 10, seeded(hot)) for _ in range(2)]
        bench.send(*twins)
        bench.send(*twins)
        if not any(_scores_cover_draws(sample) for sample in bench.samples):
            bench.unreached("the effect of a temperature or a seed, which shows only in raw log-probabilities")
        bench.again_greedily(24, twins[0])

    return Probe("sampling", script)


def _scores_cover_draws(sample: Sample) -> bool:
    """Whether every token that top-k allowed has a score, which the tests of temperatures and seeds need."""
    top_k = sample.request.sampling.top_k
    widths = [output.scores.ids.shape[1] - 1 for output in sample.completion.outputs if output.scores]
    return any(0 < top_k < width for width in widths)


def stopping() -> Probe:
    """Each of the model's end tokens, a stop token and a stop string, beside requests that run to their length."""

    def script(bench: ProbeContext) -> None:
        # Sampled hot, so that its words differ and a stop string cannot match too early.
        hot = bench.or_greedy(Sampling(temperature=2.0, top_k=16, seed=bench.random.randrange(2**31)))
        plain = bench.request(6, 10, sampling=hot)
        requests = [replace(plain, max_tokens=1), *_stopped_midway(bench, plain)]
        for token in bench.facts.end_tokens:
            ending = bench.request(4, 3, logit_bias=((token, FORCED),))
            requests += [ending, replace(ending, ignore_eos=False)]
        bench.send(*requests)
        if hot.temperature and _stops_never_met(bench):
            # An engine that does not repeat a seed's draws writes other text, which never comes to the stop.
            bench.send(*_stopped_midway(bench, replace(plain, sampling=Sampling())))
        for kind in _stops_never_met(bench):
            bench.unreached(f"{kind}, which the output never came to")
        bench.again_greedily(48, plain)

    return Probe("stopping", script)


def _stopped_midway(bench: ProbeContext, plain: Request) -> list[Request]:
    """Send the request, and give it back with a stop token and with a stop string from the middle of its output."""
    requests = []
    for output in [output for completion in bench.send(plain) for output in completion.outputs]:
        middle = output.text[len(output.text) // 3 :].replace("\ufffd", " ").strip()[:4]
        requests.append(replace(plain, stop_tokens=output.tokens[3:4]))
        requests.append(replace(plain, stop=(middle or "the", "never said")))
    return requests


def _stops_never_met(bench: ProbeContext) -> list[str]:
    """The kinds of stop that were sent, and that no output gave the engine a chance to obey."""
    met: dict[str, bool] = {}
    for sample in bench.samples:
        request = sample.request
        for output in sample.completion.outputs:
            if request.stop_tokens:
                came = any(token in request.stop_tokens for token in output.tokens)
                met["a stop token"] = came or met.get("a stop token", False)
            if request.stop:
                came = output.finish_reason == "stop" or any(stop in output.text for stop in request.stop)
                met["a stop string"] = came or met.get("a stop string", False)
    return [kind for kind, came in met.items() if not came]


def text_inputs() -> Probe:
    """Text in place of token ids: awkward characters, the tokenizer's added tokens and the chat template."""

    def script(bench: ProbeContext) -> None:
        added = bench.facts.added_tokens
        prompts: list[Prompt] = [*_AWKWARD_TEXT, "Marks: " + " and ".join(dict.fromkeys(added[:4] + added[-4:]))]
        if bench.facts.has_chat_template:
            prompts.append(Chat((("user", "Name a river."), ("assistant", "The Nile."), ("user", "And a lake?"))))
        lengths = map(len, bench.encode(prompts))
        fitting = [prompt for prompt, length in zip(prompts, lengths, strict=True) if length + 6 <= bench.max_length]
        if len(fitting) < len(prompts):
            bench.unreached(f"{len(prompts) - len(fitting)} texts that are longer than the model's context")
        bench.send(*(Request(prompt, 6, score_prompt=True) for prompt in fitting or ["A word"]))

    return Probe("text inputs", script, varies=False)


def rare_tokens() -> Probe:
    """Token ids from all over the vocabulary, its last included, where ordinary text never goes."""

    def script(bench: ProbeContext) -> None:
        vocab = bench.facts.spelled
        tokens = [bench.random.randrange(vocab * n // 120, vocab * (n + 1) // 120 + 1) % vocab for n in range(120)]
        tokens = bench.random.sample([*tokens, vocab - 1], k=len(tokens) + 1)
        requests = []
        for n in range(3):
            prompt = bench.prompt(4) + tuple(tokens[n::3])
            if prompt[-1] in bench.facts.fragments:
                prompt += (bench.plain_token,)
            requests.append(Request(prompt, 2, score_prompt=True))
        bench.send(*requests)
        bench.again_greedily(16, *requests)

    return Probe("rare tokens", script)


def user_prompts(prompts: Sequence[Prompt]) -> Probe:
    """The user's own prompts, generated until the model ends them or the tier's budget does."""

    def script(bench: ProbeContext) -> None:
        requests = []
        for number, (prompt, tokens) in enumerate(zip(prompts, bench.encode(prompts), strict=True), start=1):
            if len(tokens) >= bench.max_length or len(tokens) > bench.max_prompt:
                kept = min(bench.max_prompt, bench.max_length - 16)
                bench.unreached(f"prompt {number} past its first {kept} of {len(tokens)} tokens")
                prompt = tokens = bench.cut(tokens, kept)
            steps = bench.room(len(tokens), bench.budget.decode)
            requests.append(
                Request(prompt, steps, ignore_eos=False, score_prompt=len(tokens) <= _LONGEST_SCORED_PROMPT)
            )
        for start in range(0, len(requests), bench.settings.max_batch_size):
            bench.send(*requests[start : start + bench.settings.max_batch_size])

    return Probe("user prompts", script, varies=False)


def mixed_adapters(adapters: Sequence[Adapter]) -> Probe:
    """The adapters and the base model in one batch, then again with each row given another's adapter."""

    def script(bench: ProbeContext) -> None:
        served = [None, *adapters[: bench.settings.adapter_slots]]
        rows = [served[row % len(served)] for row in range(max(6, len(served)))]
        first = [bench.request(8 + 6 * n, 10, adapter=adapter, score_prompt=True) for n, adapter in enumerate(rows)]
        bench.send(*first)
        # The same size and the same prompts, so that anything remembered by either shows.
        rotated = rows[1:] + rows[:1]
        bench.send(*(Request(old.prompt, 10, adapter=new) for old, new in zip(first, rotated, strict=True)))

    return Probe("mixed adapters", script)


def evicted_adapters(adapters: Sequence[Adapter]) -> Probe:
    """Each adapter alone in turn, then the first again, which too few slots will have evicted."""

    def script(bench: ProbeContext) -> None:
        if len(adapters) <= bench.settings.adapter_slots:
            bench.unreached(f"eviction from {bench.settings.adapter_slots} adapter slots")
        for adapter in [*adapters, *adapters[:1]]:
            bench.send(bench.request(24, 5, adapter=adapter, score_prompt=True))

    return Probe("evicted adapters", script)


TRIGGERS = (
    stopping,
    text_inputs,
    rare_tokens,
    shared_prefixes,
    large_batch,
    long_prompts,
    sampling_settings,
    long_decode,
)
"""The probes, after `ragged_batch`, that apply to any engine. Cheapest first."""
