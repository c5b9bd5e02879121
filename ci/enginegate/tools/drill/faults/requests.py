"""Defects of sampling, stopping, beam bookkeeping and tokenizing."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from enginegate.contract import Request
from enginegate.tools.drill.wrapper import Patches

_WIDEST_SOUND_BEAM = 8
"""`beam_flags_cleared` shows only above this width."""


def _rewrite(patches: Patches, change: Callable[[Request], Request]) -> None:
    """Change each request as the engine takes it in."""

    @patches.around(patches.engine, "admit")
    def _(admit: Any, request: Request) -> Any:
        return admit(change(request))


def _discard(patches: Patches, **defaults: Any) -> None:
    """Put these values in place of each request's own sampling settings."""
    _rewrite(patches, lambda request: replace(request, sampling=replace(request.sampling, **defaults)))


def penalty_ignored(patches: Patches) -> None:
    _discard(patches, repetition_penalty=1.0)


def top_p_ignored(patches: Patches) -> None:
    _discard(patches, top_p=1.0)


def seed_ignored(patches: Patches) -> None:
    _discard(patches, seed=0)


def temperature_ignored(patches: Patches) -> None:
    """Any request that is not greedy is sampled at a temperature of 1."""

    def change(request: Request) -> Request:
        temperature = 1.0 if request.sampling.temperature > 0 else 0.0
        return replace(request, sampling=replace(request.sampling, temperature=temperature))

    _rewrite(patches, change)


def end_token_ignored(patches: Patches) -> None:
    _rewrite(patches, lambda request: replace(request, ignore_eos=True))


def only_first_end_token(patches: Patches) -> None:
    patches.set(patches.engine, "end_tokens", patches.engine.end_tokens[:1])


def beam_flags_cleared(patches: Patches) -> None:
    """A finished beam goes on, up to a safety cap."""

    def change(request: Request) -> Request:
        if request.beams <= _WIDEST_SOUND_BEAM:
            return request
        return replace(request, stop_tokens=(), max_tokens=request.max_tokens + 4)

    _rewrite(patches, change)


def beam_scored_as_parent(patches: Patches) -> None:
    """A beam that finishes early is scored over another beam's length."""

    @patches.around(patches.runner, "beam_search")
    def _(search: Any, row: Any) -> Any:
        found = search(row)
        longest = max(len(output.tokens) for output in found.outputs)
        rescored = [
            replace(output, cumulative_logprob=output.cumulative_logprob * len(output.tokens) / longest)
            for output in found.outputs
        ]
        rescored.sort(key=lambda output: -output.cumulative_logprob)
        return replace(found, outputs=tuple(rescored))


def added_token_split(patches: Patches) -> None:
    @patches.around(patches.runner.tokenizer, "encode")
    def _(encode: Any, text: str, **options: Any) -> Any:
        return encode(text, split_special_tokens=True, **options)
