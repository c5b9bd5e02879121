"""The machine for which `init` writes a model's cases, and the ways of splitting the model that it tries there."""

from typing import Any

from enginegate.plan.machine import Machine, described_machine
from enginegate.plan.placement import smallest_tp, weights_gb
from enginegate.plan.settings import Settings
from enginegate.plan.shape import Shape
from enginegate.plan.suite import AUTO

Cell = dict[str, Any]
"""Some settings of a case, by axis."""
_USUAL_MACHINES = ("4xH100", "8xH100", "8xH200", "8xB200", "8xB300", "16xB300")
_FIRST_BLACKWELL = _USUAL_MACHINES.index("8xB200")


class Sizing:
    """How a model fits the user's machine or, with none given, the smallest usual one that holds it."""

    def __init__(self, shape: Shape, settings: Settings, given: str | None) -> None:
        self._shape = shape
        self._settings = settings
        usual = _USUAL_MACHINES[_FIRST_BLACKWELL:] if "nvfp4" in (shape.quant, shape.kv_cache) else _USUAL_MACHINES
        names = (given,) if given else usual
        self.machines = [described_machine(name) for name in names]
        """A matrix may have any case that fits one of these."""
        self.name = next((name for name in names if self._ranks(described_machine(name))), names[-1])
        self.machine = described_machine(self.name)
        """The one that the smoke cases must fit."""
        self.needs_split = self._ranks(Machine(self.machine.gpus[:1])) != 1
        """Whether the model is too large for one of that machine's GPUs."""

    def _ranks(self, machine: Machine) -> int | None:
        """How many of the machine's GPUs the model takes, or None if they are too few."""
        tp = smallest_tp(self._shape, self._settings, machine)
        return tp if tp and tp <= max(len(machine.gpus), 1) else None

    def least_split(self) -> Cell:
        """The settings with which the planner takes as many GPUs as the model needs, on any machine."""
        if not self.needs_split:
            return {}
        return {"tp": AUTO, "ep": AUTO} if self._shape.experts else {"tp": AUTO}

    def splits(self, large: bool) -> list[Cell]:
        """The layouts of a suite that is about splitting, the most telling first."""
        widths = (2, 3, 4, 8) if large else (2, 3, 4)
        least = [self.least_split()] if self.needs_split else []
        experts = [{"tp": width, "ep": width} for width in widths] if self._shape.experts else []
        stages = (2, 4, 8) if self.needs_split else (2,)
        return [*least, *experts, *({"tp": width} for width in widths), *({"pp": count} for count in stages)]

    def __str__(self) -> str:
        gigabytes = weights_gb(self._shape, self._settings)
        held_in = self._settings.quant or self._settings.dtype
        return f"{self._shape.parameters / 1e9:.1f}B weights, which take at least {gigabytes:.0f} GB in {held_in}"
