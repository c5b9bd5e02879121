"""Requests that pull the triggers of known kinds of defect. Each is sized when it meets an engine."""

from collections.abc import Sequence
from dataclasses import replace

from enginegate.contract import BLOCK_TOKENS, Adapter, Request
from enginegate.gates.run import Bench, Probe


def ragged_batch() -> Probe:
    """Unequal prompts that end at different steps, around a cache block's edge; then two of them alone."""

    def script(bench: Bench) -> None:
        lengths = (3, 12, BLOCK_TOKENS - 1, BLOCK_TOKENS, BLOCK_TOKENS + 1, 2 * BLOCK_TOKENS + 5)
        requests = [bench.request(length, 20 - 2 * n, score_prompt=True) for n, length in enumerate(lengths)]
        bench.send(*requests)
        for request in requests[1:3]:
            bench.send(replace(request, max_tokens=10))

    return Probe("ragged batch", script)


def beams() -> Probe:
    """Beam search at the engine's full width."""

    def script(bench: Bench) -> None:
        width = bench.settings.beams
        bench.send(bench.request(9, 12, beams=width), bench.request(BLOCK_TOKENS - 4, 10, beams=width))

    return Probe("beams", script)


def mixed_adapters(adapters: Sequence[Adapter]) -> Probe:
    """The adapters and the base model in one batch, then again with each row given another's adapter."""

    def script(bench: Bench) -> None:
        served = [None, *adapters[: bench.settings.adapter_slots]]
        rows = [served[row % len(served)] for row in range(max(6, len(served)))]
        first = [bench.request(12 + 5 * n, 12, adapter=adapter, score_prompt=True) for n, adapter in enumerate(rows)]
        bench.send(*first)
        # The same size and the same prompts, so that anything remembered by either shows.
        rotated = rows[1:] + rows[:1]
        bench.send(*(Request(old.prompt, 12, adapter=new) for old, new in zip(first, rotated, strict=True)))
        for adapter in adapters:
            bench.send(bench.request(24, 6, adapter=adapter, score_prompt=True))

    return Probe("mixed adapters", script)
