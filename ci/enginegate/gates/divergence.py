"""What the report shows of a fidelity verdict: error by position, and the first tokens to diverge."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from enginegate.contract import Floats, Query, Tokens
from enginegate.gates.fidelity import MARGIN, POSITION_EDGES, Selection, measure, overall
from enginegate.gates.traces import FLOOR, Mask, Trace

VERSION = 1
_POINTS_IN_BAND = 8
_SEQUENCES_SHOWN = 3
_TOKENS_BEFORE = 10
_TOKENS_AFTER = 14
_CANDIDATES_SHOWN = 4
_TOKEN_CHARACTERS = 24


@dataclass(frozen=True)
class Compared:
    """One sequence, with the engine's and the reference's log-probabilities of the query's ids."""

    trace: Trace
    query: Query
    engine: Floats
    reference: Floats


def divergence(
    sequences: Sequence[Compared], spread: float, failed: bool, decode: Callable[[list[Tokens]], list[str]]
) -> dict[str, Any] | None:
    """The data that the report draws: a few kilobytes however long the run. None if there are no numbers to draw."""
    traces = [sequence.trace for sequence in sequences]
    if not traces or not all(np.isfinite(trace.engine + trace.control).all() for trace in traces):
        return None
    shown = _worst(sequences, spread) if failed else []
    return {
        "version": VERSION,
        "prefill": list(_bands(traces, decoding=False, spread=spread)),
        "decode": list(_bands(traces, decoding=True, spread=spread)),
        "tokens": [_first_tokens(sequence, decode) for sequence in shown],
    }


def _bands(traces: Sequence[Trace], decoding: bool, spread: float) -> Iterator[dict[str, Any]]:
    """The gate's own slices by position, so the limit that is drawn is the one that was applied."""
    for low, high in itertools.pairwise(POSITION_EDGES):
        selections = []
        for trace in traces:
            mask = (trace.decoding == decoding) & (trace.positions >= low) & (trace.positions < high)
            if mask.any():
                selections.append((trace, mask))
        if selections:
            yield _band(selections, low, high, spread)


def _band(selections: Sequence[Selection], low: int, high: int, spread: float) -> dict[str, Any]:
    measured = measure("", selections, spread)
    positions = np.concatenate([trace.positions[mask] for trace, mask in selections])
    distances = np.hstack([(trace.engine[mask], trace.control[mask]) for trace, mask in selections])
    logs = np.log(distances + FLOOR)
    end = high if high < POSITION_EDGES[-1] else int(positions.max()) + 1
    bins = (positions - low) * _POINTS_IN_BAND // (end - low)
    points = []
    for number in np.unique(bins):
        in_bin = bins == number
        engine, control = np.exp(logs[:, in_bin].mean(axis=1))
        points.append(f"{int(positions[in_bin].mean())} {engine:.3g} {control:.3g}")
    return {
        "from": low,
        "to": end - 1,
        "error": _short(measured.engine),
        "limit": _short(measured.limit * measured.control),
        # As lists of numbers they would make a large merge several times slower.
        "points": ";".join(points),
    }


def _worst(sequences: Sequence[Compared], spread: float) -> list[Compared]:
    """The sequences to show. Those that start alike would show the same tokens, so only the worst of them is kept."""
    worst_first = sorted(sequences, key=lambda sequence: -overall([sequence.trace], spread).excess)
    units: dict[object, Compared] = {}
    for sequence in worst_first:
        units.setdefault(sequence.trace.unit, sequence)
    diverging = [sequence for sequence in units.values() if _diverges(sequence.trace).any()]
    return diverging[:_SEQUENCES_SHOWN] or worst_first[:1]


def _diverges(trace: Trace) -> Mask:
    """Which tokens are further from the reference than the margin times the control's worst token."""
    threshold = MARGIN * (trace.control.max() + FLOOR)
    diverges: Mask = (trace.engine + FLOOR) / threshold > 1
    return diverges


def _first_tokens(sequence: Compared, decode: Callable[[list[Tokens]], list[str]]) -> dict[str, Any]:
    """The text around the first token that diverges, or else the worst, and the candidates for that token."""
    trace = sequence.trace
    ids = sequence.query.ids
    diverges = _diverges(trace)
    row = int(diverges.argmax() if diverges.any() else trace.engine.argmax())
    position = int(trace.positions[row])
    before = sequence.query.tokens[max(0, position - _TOKENS_BEFORE) : position]
    after = ids[row : row + _TOKENS_AFTER, 0].tolist()
    # The token in column 0 usually comes again among the likeliest.
    _, distinct_columns = np.unique(ids[row], return_index=True)
    columns = sorted(distinct_columns.tolist())[:_CANDIDATES_SHOWN]

    wanted = sorted({*before, *after, *ids[row, columns].tolist()})
    texts = decode([(token,) for token in wanted])
    names = {token: text[:_TOKEN_CHARACTERS] or f"<{token}>" for token, text in zip(wanted, texts, strict=True)}
    candidates = []
    for column in columns:
        engine = round(float(sequence.engine[row, column]), 4)
        reference = round(float(sequence.reference[row, column]), 4)
        candidates.append([names[int(ids[row, column])], engine, reference])
    return {
        "sequence": trace.name,
        "position": position,
        "phase": "decode" if trace.decoding[row] else "prefill",
        "before": [names[token] for token in before],
        "after": [[names[token], _short(trace.engine[n]), bool(diverges[n])] for n, token in enumerate(after, row)],
        "candidates": candidates,
    }


def _short(value: Any) -> float:
    return float(f"{value:.3g}")
