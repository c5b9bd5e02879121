"""Defects of sampling, stopping, beam bookkeeping and tokenizing."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from enginegate.contract import Request
from enginegate.tools.drill.wrapper import Patches


def _rewrite(patches: Patches, change: Callable[[Request], Request]) -> None:
    patches.around(patches.engine, "admit")(lambda admit, request: admit(change(request)))


def _discard(patches: Patches, **defaults: Any) -> None:
    _rewrite(patches, lambda request: replace(request, sampling=replace(request.sampling, **defaults)))


def penalty_ignored(patches: Patches) -> None:
    _discard(patches, repetition_penalty=1.0)


def top_p_ignored(patches: Patches) -> None:
    _discard(patches, top_p=1.0)


def seed_ignored(patches: Patches) -> None:
    _discard(patches, seed=0)


def temperature_ignored(patches: Patches) -> None:
    _rewrite(patches, lambda r: replace(r, sampling=replace(r.sampling, temperature=float(r.sampling.temperature > 0))))


def end_token_ignored(patches: Patches) -> None:
    _rewrite(patches, lambda request: replace(request, ignore_eos=True))


def only_first_end_token(patches: Patches) -> None:
    patches.set(patches.engine, "end_tokens", patches.engine.end_tokens[:1])


def beam_flags_cleared(patches: Patches) -> None:
    """A finished beam goes on, up to a safety cap."""
    _rewrite(patches, lambda r: replace(r, stop_tokens=(), max_tokens=r.max_tokens + 4) if r.beams > 8 else r)


def beam_scored_as_parent(patches: Patches) -> None:
    """A beam that finishes early is scored over another beam's length."""

    @patches.around(patches.runner, "beam_search")
    def _(search: Any, row: Any) -> Any:
        found = search(row)
        longest = max(len(output.tokens) for output in found.outputs)
        rescored = [
            replace(o, cumulative_logprob=o.cumulative_logprob * len(o.tokens) / longest) for o in found.outputs
        ]
        return replace(found, outputs=tuple(sorted(rescored, key=lambda output: -output.cumulative_logprob)))


def added_token_split(patches: Patches) -> None:
    patches.around(patches.runner.tokenizer, "encode")(
        lambda encode, text, **options: encode(text, split_special_tokens=True, **options)
    )
