"""The records in which the controller and the reference's worker speak of the direction of an engine's error."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from enginegate.contract import Adapter, Floats, Scores, Tokens

Kind = Literal[
    "gain",
    "routed scale",
    "attention scale",
    "rotary speed",
    "rotary base",
    "key scale",
    "value scale",
    "epsilon",
    "temperature",
    "adapter scale",
    "head",
    "output swap",
    "query swap",
    "window",
    "activation",
    "neurons",
    "expert",
    "expert swap",
]
"""A way in which a model can be wrong. The kinds from `head` on have parts, and serve only to name a suspect."""
Part = int | str | tuple[int, int] | None
"""A head, a pair of heads or of experts, a window's length, an activation's name, a slice of neurons or an expert."""
Phase = Literal["both", "prefill", "decode"]
PHASES: tuple[Phase, ...] = ("both", "prefill", "decode")

NEURON_SLICES = 48
"""An MLP is cut into this many parts, so that the shard of one rank in 2, 3, 4, 8 or 16 is a run of them."""
NO_WINDOW = 0
"""The part of the kind `window` in which a layer attends to all earlier tokens."""


@dataclass(frozen=True)
class Knob:
    """One thing in the reference that can be turned. At 0 it changes nothing, and a gain at -1 is lost."""

    kind: Kind
    layer: int | None
    """None turns it in every layer."""
    block: str
    """`attention`, `mixer` or `mlp`, or a word for a part of the model that is none of those."""


@dataclass(frozen=True)
class Direction:
    """The way in which the log-probabilities move as one part of a knob is turned."""

    knob: Knob
    part: Part = None


@dataclass(frozen=True)
class Change:
    """A supposed fault, which can be applied to the reference: some parts of a knob, all turned by one amount."""

    knob: Knob
    amount: float
    parts: tuple[Part, ...] = (None,)
    phase: Phase = "both"


@dataclass(frozen=True, kw_only=True)
class Observation:
    """One sequence, and the tokens that the engine and the control each found likeliest at its last positions."""

    tokens: Tokens
    prompt_length: int
    adapter: Adapter | None
    engine: Scores
    """Unlike other scores, these and the control's have no column for the token that came next."""
    control: Scores


@dataclass(frozen=True, kw_only=True)
class Slopes:
    """How the errors of some sequences lean in each direction. Each array is indexed by [sequence, phase, direction].

    `engine / information` is the amount by which the knob would best be turned to give the engine's error.
    """

    directions: list[Direction]
    engine: Floats
    """The sum, over positions, of the engine's weighted error times the direction."""
    control: Floats
    engine_scatter: Floats
    """The sum of the squares of the terms of `engine`, which would be its variance if positions were independent."""
    control_scatter: Floats
    information: Floats
    """An estimate of the sum of the direction's weighted square."""
    scored: Floats
    """[sequence, phase]: how many positions have scores."""
    log_ratios: Floats
    """[sequence]: the mean logarithm of the size of the engine's error over the control's."""

    @property
    def noise_ratio(self) -> float:
        """The engine's typical error over the control's."""
        return math.exp(np.average(self.log_ratios, weights=self.scored[:, 0]))

    def joined(self, other: "Slopes") -> "Slopes":
        """These sequences, and then the other's. A direction that one of the two lacks is 0 there."""
        directions = list(dict.fromkeys([*self.directions, *other.directions]))

        def join(name: str) -> Floats:
            return np.concatenate([slopes._in_columns(getattr(slopes, name), directions) for slopes in (self, other)])

        return Slopes(
            directions=directions,
            engine=join("engine"),
            control=join("control"),
            engine_scatter=join("engine_scatter"),
            control_scatter=join("control_scatter"),
            information=join("information"),
            scored=np.concatenate([self.scored, other.scored]),
            log_ratios=np.concatenate([self.log_ratios, other.log_ratios]),
        )

    def _in_columns(self, values: Floats, directions: list[Direction]) -> Floats:
        spread = np.zeros((*values.shape[:2], len(directions)))
        spread[..., [directions.index(direction) for direction in self.directions]] = values
        return spread
