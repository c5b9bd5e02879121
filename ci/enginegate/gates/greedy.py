"""Are greedy tokens further from the reference's than noise of the control's size would put them?

An engine is modelled as taking the best token after adding noise to the reference's log-probabilities. The test is
the likelihood ratio of more noise against the control's, which exceeds 1/a with probability at most a.
"""

import math
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from enginegate.contract import Floats, Scores
from enginegate.gates.fidelity import MARGIN
from enginegate.gates.traces import FLOOR, Trace
from enginegate.gates.verdict import ALPHA

OUTLIERS = 0.02
"""The share of a healthy engine's tokens that may be as noisy as the control's worst."""
_GUMBEL = math.sqrt(6) / math.pi
"""Gumbel noise of deviation 1 turns an argmax into a softmax at this temperature."""
_WRONG_RATIOS = 4.0 * 2.0 ** np.arange(15)
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(7)
_ERRORS = FLOOR * 2.0 ** np.arange(0, 16, 0.25)
_TRIALS = 15
_LIMIT = -math.log(ALPHA)


class GreedyTest:
    def __init__(self, outputs: Sequence[tuple[Trace, Scores]], spread: float) -> None:
        self._steps = _distinct_steps(outputs)
        # The reference's likeliest tokens, then the engine's own if it is none of them.
        rows, picks = [], []
        width = min(scores.ids.shape[1] for _, scores in outputs)
        for _, scores, step in self._steps:
            listed = np.flatnonzero(scores.ids[step, 1:width] == scores.ids[step, 0])
            rows.append([*scores.logprobs[step, 1:width], -np.inf if len(listed) else scores.logprobs[step, 0]])
            picks.append(listed[0] if len(listed) else width - 1)
        self._logprobs, self._picks = np.array(rows), np.array(picks)
        self._noise = FLOOR + np.array([max(t.control[n], np.median(t.control)) for t, _, n in self._steps])

        units: dict[Hashable, int] = {}
        self._units = np.array([units.setdefault(trace.unit, len(units)) for trace, _, _ in self._steps])
        worst = np.full_like(self._noise, self._noise.max())
        healthy = MARGIN * np.exp(spread * _NODES)
        self._healthy = np.logaddexp(
            math.log(1 - OUTLIERS) + self._chances(self._noise, healthy),
            math.log(OUTLIERS) + self._chances(worst, healthy),
        )
        self._wrong = self._chances(self._noise, _WRONG_RATIOS)

    def problems(self) -> list[str]:
        """The worst slice, if any is over the limit."""
        groups: dict[str, list[int]] = {}
        for index, (trace, _, step) in enumerate(self._steps):
            phase = "decode" if trace.decoding[step] else "prefill"
            adapter = [f"adapter {trace.adapter}"] if trace.adapter else []
            for name in ("overall", phase, trace.probe, trace.name, f"batch of {trace.batch}", *adapter):
                groups.setdefault(name, []).append(index)
        evidence = {name: self._evidence(self._picks, np.array(members)) for name, members in groups.items()}
        name = max(evidence, key=lambda name: evidence[name])
        if evidence[name] <= _LIMIT:
            return []
        members = groups[name]
        index = max(members, key=lambda n: self._steps[n][0].engine[self._steps[n][2]] / self._noise[n])
        trace, _, step = self._steps[index]
        last = self._logprobs.shape[1] - 1
        rank = f"rank {self._picks[index] + 1}" if self._picks[index] < last else f"a rank beyond {last}"
        return [
            f"{name}: {np.count_nonzero(self._picks[members])} of {len(members)} greedy tokens are not the "
            f"reference's, which is e^{evidence[name]:.0f} times likelier with more noise than the control's (the "
            f"limit is e^{_LIMIT:.0f}). The worst, {trace.name} at position {trace.positions[step]}, has {rank} and "
            f"lies {trace.engine[step]:.2g} nats below the best, where the control errs by {self._noise[index]:.2g}"
        ]

    def summary(self) -> str:
        same = len(self._picks) - np.count_nonzero(self._picks)
        rest = ", and the rest near ties" if same < len(self._picks) else ""
        return f"{same} of {len(self._picks)} distinct greedy tokens are the reference's{rest}"

    def sensitivity(self) -> float:
        """The least typical error at which most simulated engines fail on these positions."""
        draws = np.random.default_rng(0).standard_normal((_TRIALS, *self._logprobs.shape))
        everything = np.arange(len(self._picks))
        for error in _ERRORS[self._noise.min() < _ERRORS]:
            picks = (self._logprobs + error * draws).argmax(axis=2)
            if np.median([self._evidence(trial, everything) for trial in picks]) > _LIMIT:
                return float(error)
        return math.inf

    def _chances(self, noise: Floats, ratios: Floats) -> Floats:
        """The log chance of each candidate: by step, candidate and ratio."""
        scaled = self._logprobs[:, :, None] / (_GUMBEL * noise[:, None, None] * ratios)
        chances: Floats = scaled - np.logaddexp.reduce(scaled, axis=1, keepdims=True)
        return chances

    def _evidence(self, picks: NDArray[np.int64], members: NDArray[np.int64]) -> float:
        # A healthy sequence has a level of noise of its own, which all of its tokens share.
        by_unit = np.zeros((self._units.max() + 1, len(_NODES)))
        np.add.at(by_unit, self._units[members], self._healthy[members, picks[members]])
        healthy = np.logaddexp.reduce(by_unit + np.log(_WEIGHTS / _WEIGHTS.sum()), axis=1).sum()
        wrong = np.logaddexp.reduce(self._wrong[members, picks[members]].sum(axis=0)) - math.log(len(_WRONG_RATIOS))
        return float(wrong - healthy)


def _distinct_steps(outputs: Sequence[tuple[Trace, Scores]]) -> list[tuple[Trace, Scores, int]]:
    """A sequence that loops, or is sent twice, meets the same near tie again, which is one piece of evidence.

    A repeat counts only if the engine then chose otherwise.
    """
    steps: dict[Hashable, tuple[Trace, Scores, int]] = {}
    for trace, scores in outputs:
        for step, ids in enumerate(scores.ids):
            before = scores.ids[step - 1, 0] if step else None
            steps.setdefault((trace.unit, before, *ids[:3]), (trace, scores, step))
    return list(steps.values())
