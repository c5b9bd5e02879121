"""What the report shows of a fidelity verdict: error by position, and the first tokens to diverge."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from enginegate.contract import Floats, Query, Tokens
from enginegate.gates.fidelity import MARGIN, POSITION_EDGES, measure, overall
from enginegate.gates.traces import FLOOR, Trace

VERSION = 1
_POINTS_IN_BAND = 8
_SEQUENCES, _BEFORE, _AFTER, _CANDIDATES, _TOKEN_CHARACTERS = 3, 10, 14, 4, 24


@dataclass(frozen=True)
class Compared:
    """One sequence, with both sides' log-probabilities of the query's ids."""

    trace: Trace
    query: Query
    engine: Floats
    reference: Floats


def divergence(
    sequences: Sequence[Compared], spread: float, failed: bool, decode: Callable[[list[Tokens]], list[str]]
) -> dict[str, Any] | None:
    """A few kilobytes however long the run. None if there are no numbers to draw."""
    traces = [sequence.trace for sequence in sequences]
    if not traces or not all(np.isfinite(trace.engine + trace.control).all() for trace in traces):
        return None
    return {
        "version": VERSION,
        "prefill": list(_bands(traces, False, spread)),
        "decode": list(_bands(traces, True, spread)),
        "tokens": [_first_tokens(sequence, decode) for sequence in _worst(sequences, spread)] if failed else [],
    }


def _bands(traces: Sequence[Trace], decoding: bool, spread: float) -> Iterator[dict[str, Any]]:
    """The gate's own slices by position, so the limit that is drawn is the one that was applied."""
    for low, high in itertools.pairwise(POSITION_EDGES):
        masks = [(t, (t.decoding == decoding) & (t.positions >= low) & (t.positions < high)) for t in traces]
        if not (parts := [(trace, mask) for trace, mask in masks if mask.any()]):
            continue
        band = measure("", parts, spread)
        positions = np.concatenate([trace.positions[mask] for trace, mask in parts])
        logs = np.log(np.hstack([(trace.engine[mask], trace.control[mask]) for trace, mask in parts]) + FLOOR)
        end = high if high < POSITION_EDGES[-1] else int(positions.max()) + 1
        bins = (positions - low) * _POINTS_IN_BAND // (end - low)
        points = [(positions[bins == n].mean(), *np.exp(logs[:, bins == n].mean(axis=1))) for n in np.unique(bins)]
        yield {
            "from": low,
            "to": end - 1,
            "error": _short(band.engine),
            "limit": _short(band.limit * band.control),
            # Position, engine and control. As lists of numbers they would make a large merge several times slower.
            "points": ";".join(f"{int(at)} {engine:.3g} {control:.3g}" for at, engine, control in points),
        }


def _worst(sequences: Sequence[Compared], spread: float) -> list[Compared]:
    """Sequences that start alike would show the same tokens, so only the worst of them is kept."""
    units: dict[object, Compared] = {}
    for sequence in sorted(sequences, key=lambda sequence: -overall([sequence.trace], spread).excess):
        units.setdefault(sequence.trace.unit, sequence)
    straying = [sequence for sequence in units.values() if _beyond(sequence.trace).any()]
    return straying[:_SEQUENCES] or list(units.values())[:1]


def _beyond(trace: Trace) -> Floats:
    """How many times over its threshold each token is, or 0. That is the margin times the control's worst token."""
    excess: Floats = (trace.engine + FLOOR) / (MARGIN * (trace.control.max() + FLOOR))
    return np.where(excess > 1, excess, 0)


def _first_tokens(sequence: Compared, decode: Callable[[list[Tokens]], list[str]]) -> dict[str, Any]:
    trace, ids, beyond = sequence.trace, sequence.query.ids, _beyond(sequence.trace)
    row = int((beyond > 0).argmax() if beyond.any() else trace.engine.argmax())
    position = int(trace.positions[row])
    before = list(sequence.query.tokens[max(0, position - _BEFORE) : position])
    after = ids[row : row + _AFTER, 0].tolist()
    columns = sorted(np.unique(ids[row], return_index=True)[1].tolist())[:_CANDIDATES]
    wanted = sorted({*before, *after, *ids[row, columns].tolist()})
    texts = decode([(token,) for token in wanted])
    names = {token: text[:_TOKEN_CHARACTERS] or f"<{token}>" for token, text in zip(wanted, texts, strict=True)}
    return {
        "sequence": trace.name,
        "position": position,
        "phase": "decode" if trace.decoding[row] else "prefill",
        "before": [names[token] for token in before],
        "after": [[names[token], _short(trace.engine[n]), bool(beyond[n])] for n, token in enumerate(after, row)],
        "candidates": [
            [
                names[int(ids[row, n])],
                round(float(sequence.engine[row, n]), 4),
                round(float(sequence.reference[row, n]), 4),
            ]
            for n in columns
        ],
    }


def _short(value: Any) -> float:
    return float(f"{value:.3g}")
