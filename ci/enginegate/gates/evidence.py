"""Proof that a feature was on. An engine that quietly ignored it would often pass every other gate."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from enginegate.contract import BLOCK_TOKENS, Floats, RankReport
from enginegate.gates.fidelity import nearer_to, overall
from enginegate.gates.probing import Sample
from enginegate.gates.traces import FLOOR, Trace
from enginegate.gates.verdict import Finding
from enginegate.plan.settings import DTYPE_BYTES, WEIGHT_BITS, Settings
from enginegate.plan.shape import Shape

UNSPLIT_ALLOWANCE = 1.25
"""Routers, and in some families attention, stay whole on every rank."""
LEAST_QUANTIZED = 0.9


def judge_ranks(
    ranks: Sequence[RankReport], settings: Settings, shape: Shape, weight_count: int, weights_only: bool
) -> Iterator[Finding]:
    """`weight_count` is the number of values in the checkpoint's decoder-layer matrices."""
    whole = weight_count * (WEIGHT_BITS[settings.quant] / 8 if settings.quant else DTYPE_BYTES[settings.dtype])
    if settings.ranks > 1:
        yield _shards(ranks, settings, shape, whole)
    if settings.quant:
        yield _storage(ranks, settings, whole)
    if settings.quant == "fp8" and not weights_only:
        yield _fp8_kernels(ranks)
    if settings.kv_cache and not weights_only:
        wrong = [f"rank {r.rank} caches in {r.kv_cache_dtype}" for r in ranks if r.kv_cache_dtype != settings.kv_cache]
        yield Finding.of("KV cache", wrong, f"held in {settings.kv_cache}")


def _shards(ranks: Sequence[RankReport], settings: Settings, shape: Shape, whole: float) -> Finding:
    problems = [] if len(ranks) == settings.ranks else [f"{len(ranks)} ranks answered, not {settings.ranks}"]
    if sorted(layer for rank in ranks for layer in rank.layers) != sorted([*range(shape.layers)] * settings.tp):
        problems.append(f"each layer should be on {settings.tp} ranks, which hold {[r.layers for r in ranks]}")
    for rank in ranks:
        share, fair = rank.layer_bytes / whole, len(rank.layers) / shape.layers / settings.tp
        if len(rank.layers) > shape.layers // settings.pp + shape.layers % settings.pp or not rank.layers:
            problems.append(f"rank {rank.rank} holds {len(rank.layers)} of {shape.layers} layers")
        elif not fair * 0.99 <= share <= fair * UNSPLIT_ALLOWANCE:
            problems.append(f"rank {rank.rank} holds {share:.0%} of the layers' weights; its share is {fair:.0%}")
        if shape.experts and rank.experts != shape.experts // settings.ep:
            problems.append(f"rank {rank.rank} holds {rank.experts} of {shape.experts} experts at EP {settings.ep}")
        if rank.embedding_shape and settings.embedding != "auto":
            rows = math.ceil(shape.vocab / settings.tp) if settings.embedding == "vocab" else shape.vocab
            columns = shape.hidden // settings.tp if settings.embedding == "hidden" else shape.hidden
            if not rows - settings.tp < rank.embedding_shape[0] <= rows or rank.embedding_shape[1] != columns:
                problems.append(f"rank {rank.rank}'s embedding is {rank.embedding_shape}, not {(rows, columns)}")
    held = ", ".join(f"rank {r.rank} {r.layer_bytes / whole:.0%} (in {len(r.layers)} layers)" for r in ranks)
    return Finding.of("shards", problems, f"share of the layers' weights: {held}")


def _storage(ranks: Sequence[RankReport], settings: Settings, whole: float) -> Finding:
    held, low = sum(rank.layer_bytes for rank in ranks), sum(rank.quantized_bytes for rank in ranks)
    summary = f"{low / max(held, 1):.0%} of the layers' {held / 1e6:.1f} MB are held in {settings.quant}"
    fine = low >= LEAST_QUANTIZED * held > 0 and held <= whole * UNSPLIT_ALLOWANCE
    return Finding.of(
        "quantized weights", [] if fine else [f"{summary}; expected all of {whole / 1e6:.1f} MB"], summary
    )


def _fp8_kernels(ranks: Sequence[RankReport]) -> Finding:
    kind = "emulated fp8" if ranks[0].device == "CPU" else "fp8"
    idle = [
        f"rank {rank.rank} ran no {kind} matrix kernel on {rank.device}" for rank in ranks if not rank.kernels.get(kind)
    ]
    calls = sum(rank.kernels.get(kind, 0) for rank in ranks)
    return Finding.of("FP8 kernels", idle, f"{calls} {kind} matrix products on {ranks[0].device}")


def judge_adapter_effect(
    name: str, traces: Sequence[Trace], from_base: Sequence[Floats], effects: Sequence[Floats], stray: Sequence[str]
) -> Finding:
    """The adapter was on if the engine is clearly further from the base model than from the adapted one.

    `from_base` holds the engine's distances from the base model, and `effects` the adapted reference's.
    """
    if stray:
        return stray_adapter(name, stray)
    moved = nearer_to(
        [replace(t, engine=errors, control=t.engine) for t, errors in zip(traces, from_base, strict=True)]
    )
    due = overall([replace(trace, engine=errors) for trace, errors in zip(traces, effects, strict=True)])
    summary = f"{name} should move the output by {due.engine:.2g} nats and moved it by {moved.engine:.2g}"
    summary += f"; noise is {due.control:.2g}"
    figures = {"effect": moved.engine}
    if due.engine < 2 * FLOOR:
        return Finding(
            "adapter", "failed", f"{name} changes nothing, even in the reference. Are its weights zero?", figures
        )
    if moved.excess > 1:
        return Finding("adapter", "passed", summary, figures)
    if due.excess > 1:
        return Finding("adapter", "failed", f"{summary}. The engine ignored it.", figures)
    return Finding("adapter", "inconclusive", f"{summary}, which hides it. Try a wider precision.", figures)


def stray_adapter(name: str, stray: Sequence[str]) -> Finding:
    message = f"{name} does not load whole: {len(stray)} keys are unused or missing, such as {stray[0]}"
    return Finding("adapter", "failed", message)


def judge_reuse(samples: Sequence[Sample], counted: int = 0) -> Finding:
    """`counted` is what the engine's own counter gained, for one that does not say it of each request.

    A few tokens prove nothing: a cache that matches token by token finds the first token of any prompt.
    """
    each = [sample.completion.reused_tokens for sample in samples]
    longest = max((len(sample.completion.prompt_tokens) for sample in samples), default=0)
    least = max(1, min(BLOCK_TOKENS, longest // 2))
    best = max([counted, *each])
    if best >= least:
        return Finding("prefix reuse", "passed", f"{max(counted, sum(each))} prompt tokens came from the cache")
    found = f"only {best} of the {longest} tokens" if best else "no token"
    return Finding("prefix reuse", "failed", f"block reuse is on, but {found} of a repeated prompt came from the cache")


def describe_speculation(drafted: int, accepted: int) -> Finding:
    """Whether drafts are accepted depends on the text, so this says what was exercised and never fails."""
    summary = f"{accepted} of {drafted} drafted tokens were accepted"
    return Finding("speculation", "passed", summary, {"drafted": drafted, "accepted": accepted})
