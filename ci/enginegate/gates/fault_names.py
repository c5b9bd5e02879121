"""Words for a knob of the reference, and for the fault that turning it stands for."""

import math
from collections.abc import Iterable, Sequence

from enginegate.directions import NEURON_SLICES, NO_WINDOW, Kind, Knob, Part, Phase

_BLOCKS = {"mlp": "MLP"}
_SUBJECTS: dict[Kind, str] = {
    "routed scale": "the routed experts' scale",
    "attention scale": "the attention scale",
    "rotary speed": "the rotary frequencies",
    "rotary base": "the rotary base",
    "key scale": "the scale of cached keys",
    "value scale": "the scale of cached values",
    "epsilon": "the norms' epsilon",
    "temperature": "the logits' temperature",
    "adapter scale": "the adapters' scale",
    "gain": "one gain across all layers",
}
_LOST = 0.1
"""A part whose output is less than this share of the reference's is called lost."""


def place_of(knob: Knob) -> str:
    """Such as "layer 21, MLP"."""
    block = _BLOCKS.get(knob.block, knob.block)
    if knob.layer is not None:
        return f"layer {knob.layer}, {block}"
    if knob.block == "all":
        return "every block"
    return f"every layer, {block}" if knob.block in ("attention", "mixer", "mlp") else f"the {block}"


def describe(knob: Knob, amount: float, parts: Sequence[Part] = (None,), phase: Phase = "both") -> str:
    """Such as "layer 21, MLP: its output is 0.93 of the reference's"."""
    when = "" if phase == "both" else f", in {phase} only"
    return f"{place_of(knob)}{when}: {_fault(knob.kind, amount, parts)}"


def kinds_tested(knobs: Iterable[Knob]) -> str:
    kinds = {knob.kind for knob in knobs if knob.layer is None}
    return ", ".join(subject for kind, subject in _SUBJECTS.items() if kind in kinds)


def _fault(kind: Kind, amount: float, parts: Sequence[Part]) -> str:
    first = parts[0]
    if kind == "gain":
        return _output_of("its output", amount)
    if kind in ("head", "expert"):
        names = ", ".join(sorted(map(str, parts), key=int))
        return _output_of(f"the output of {kind}{'s' if len(parts) > 1 else ''} {names}", amount)
    if kind == "neurons":
        slices = [part for part in parts if isinstance(part, int)]
        span = f"{min(slices) / NEURON_SLICES:.0%} to {(max(slices) + 1) / NEURON_SLICES:.0%}"
        return _output_of(f"the output of the neurons from {span} of its width", amount)
    if isinstance(first, tuple) and kind == "expert swap":
        return f"experts {first[0]} and {first[1]} have changed places"
    if isinstance(first, tuple):
        what = "queries" if kind == "query swap" else "outputs"
        return f"the {what} of heads {first[0]} and {first[1]} have changed places"
    if kind == "window":
        return "it sees all earlier tokens" if first == NO_WINDOW else f"it sees only about the last {first} tokens"
    if kind == "activation":
        return f"its activation is {first}"
    if kind == "rotary base":
        return f"the rotary base is wrong, so that the slowest frequency is {_factor(math.exp(-amount))}"
    if kind == "temperature":
        return f"their scale, which is one over the temperature, is {_factor(1 + amount)}"
    verb = "are" if kind == "rotary speed" else "is"
    return f"{_SUBJECTS[kind]} {verb} {_factor(1 + amount)}"


def _output_of(subject: str, amount: float) -> str:
    if abs(1 + amount) < _LOST:
        return f"{subject} is lost"
    return f"{subject} is {_factor(1 + amount)}"


def _factor(factor: float) -> str:
    digits = 3 if abs(factor - 1) < 0.02 else 2
    return f"{factor:.{digits}f} {'of' if factor < 1 else 'times'} the reference's"
