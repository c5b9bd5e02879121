import json
from dataclasses import replace

import numpy as np
import pytest

from enginegate.contract import Query
from enginegate.gates import fidelity
from enginegate.gates.divergence import Compared, divergence
from enginegate.gates.traces import Trace, distance


def sequence(number, length, breaks_at):
    """Token n is at position n, and the first 20 are the prompt."""
    rng, positions = np.random.default_rng(number), np.arange(1, length)
    ids = positions[:, None] + np.array([0, 0, 1, 2])
    reference = -rng.uniform(0, 5, ids.shape)
    engine = reference + rng.normal(0, 1e-3, ids.shape) + (positions >= breaks_at)[:, None]
    trace = Trace(
        name=f"probe #{number}",
        probe="probe",
        unit=number,
        positions=positions,
        decoding=positions > 20,
        engine=distance(engine, reference),
        control=rng.uniform(1e-3, 2e-3, len(positions)),
    )
    return Compared(trace, Query(tuple(range(length - 1)), ids), engine, reference)


def picture(sequences, failed=True):
    return divergence(sequences, fidelity.SEQUENCE_SPREAD, failed, lambda tokens: [f"t{token}" for (token,) in tokens])


def test_it_shows_where_a_defect_starts_against_the_gates_own_limits():
    sequences = [sequence(0, 100, breaks_at=100), sequence(1, 100, breaks_at=70)]
    shown = picture(sequences)
    (tokens,) = shown["tokens"]
    assert (tokens["sequence"], tokens["position"], tokens["phase"]) == ("probe #1", 70, "decode")
    assert (tokens["before"][-1], tokens["after"][0][0]) == ("t69", "t70")
    assert [name for name, _, _ in tokens["candidates"]] == ["t70", "t71", "t72"]
    assert [engine - reference for _, engine, reference in tokens["candidates"]] == pytest.approx([1] * 3, abs=0.01)

    assert [band["error"] > band["limit"] for band in shown["decode"]] == [False, False, True]
    judged = {part.name: part for part in fidelity.slices([s.trace for s in sequences], fidelity.SEQUENCE_SPREAD)}
    for phase in ("prefill", "decode"):
        for band in shown[phase]:
            part = judged[f"{phase}, positions {band['from']} to {band['to']}"]
            assert band["limit"] == pytest.approx(part.limit * part.control, rel=0.01)


def test_it_stays_small_and_never_draws_a_nan():
    long = [sequence(number, 9000, breaks_at=0) for number in range(8)]
    assert len(json.dumps(picture(long))) < 6000
    assert picture(long, failed=False)["tokens"] == []
    assert picture([replace(long[0], trace=replace(long[0].trace, engine=long[0].trace.engine * np.nan))]) is None
