"""How far each knob is turned at each position of one batch. The hooks in `knobs` ask, and these answer."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch

from enginegate.directions import Change, Kind, Knob, Part

_IN_EACH_LAYER: tuple[Kind, ...] = ("gain", "attention scale", "routed scale")
"""The gate tests these in each layer, and the other kinds only in all layers at once."""
_WITH_PARTS: tuple[Kind, ...] = ("head", "output swap", "query swap", "window", "activation", "neurons", "expert")
_FINE_IN_EACH_LAYER: tuple[Kind, ...] = ("rotary speed", "rotary base", *_WITH_PARTS)

Route = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Turned:
    """Some parts of a knob, and their amounts as [row, position, part]."""

    parts: Sequence[Part]
    amounts: torch.Tensor


class Dials(ABC):
    """The state of every knob for one batch. `decoding` marks the positions that the engine computed step by step."""

    def __init__(self, decoding: torch.Tensor) -> None:
        self.decoding = decoding
        self.rows, self.length = decoding.shape
        self.on = True
        """While this is False, no knob does anything."""

    @abstractmethod
    def is_on(self, knob: Knob) -> bool: ...

    @abstractmethod
    def _turned(self, knob: Knob, offered: Sequence[Part]) -> Turned: ...

    def route(self, layer: int, chosen: torch.Tensor, weights: torch.Tensor) -> Route:
        """The experts that a layer's tokens go to, and their weights, given what its router says."""
        return chosen, weights

    def parts(self, knob: Knob, offered: Sequence[Part]) -> Turned | None:
        """The parts that are turned, of a knob that has the `offered` ones."""
        return self._turned(knob, offered) if offered and self.is_on(knob) else None

    def gains(self, knob: Knob, count: int) -> torch.Tensor | None:
        """The amount of every part, of a knob whose parts are numbered."""
        turned = self.parts(knob, range(count))
        if turned is None:
            return None
        everything = turned.amounts.new_zeros(self.rows, self.length, count)
        return everything.index_add(2, torch.tensor(turned.parts, device=everything.device), turned.amounts)

    def amount(self, knob: Knob, per_layer: bool = True) -> torch.Tensor | None:
        """Of a knob with no parts, as [row, position, 1]. It is what is turned in this layer and in all layers."""
        knobs = [replace(knob, layer=None)]
        if per_layer and knob.layer is not None:
            knobs.append(knob)
        if knob.kind == "gain":
            knobs.append(Knob("gain", None, "all"))
        amounts = [self._turned(one, [None]).amounts for one in knobs if self.is_on(one)]
        return torch.stack(amounts).sum(dim=0) if amounts else None


class AtZero(Dials):
    """Every knob at 0, as a tensor that collects a gradient. `fine` adds those that serve only to name a suspect."""

    def __init__(self, decoding: torch.Tensor, fine: bool, left_out: Collection[Kind]) -> None:
        super().__init__(decoding)
        self._in_each_layer = _IN_EACH_LAYER + (_FINE_IN_EACH_LAYER if fine else ())
        self._left_out = left_out
        self.used: dict[Knob, Turned] = {}
        """The knobs that a hook has asked for since this was last cleared."""

    def is_on(self, knob: Knob) -> bool:
        if not self.on or knob.kind in self._left_out:
            return False
        return knob.layer is None or knob.kind in self._in_each_layer

    def _turned(self, knob: Knob, offered: Sequence[Part]) -> Turned:
        if knob not in self.used:
            zeros = torch.zeros(self.rows, self.length, len(offered), device=self.decoding.device, requires_grad=True)
            self.used[knob] = Turned(offered, zeros)
        return self.used[knob]


class Changed(Dials):
    """One knob turned as a change says, or none. Dials that share `routes` all follow the first one's routing."""

    def __init__(self, decoding: torch.Tensor, change: Change | None, routes: dict[int, Route] | None) -> None:
        super().__init__(decoding)
        self._change = change
        self._routes = routes

    def route(self, layer: int, chosen: torch.Tensor, weights: torch.Tensor) -> Route:
        """A token keeps the weights that its router now gives, unless the router would send it to other experts."""
        if self._routes is None:
            return chosen, weights
        held_chosen, held_weights = self._routes.setdefault(layer, (chosen, weights))
        stays = (chosen.sort().values == held_chosen.sort().values).all(dim=-1, keepdim=True)
        return torch.where(stays, chosen, held_chosen), torch.where(stays, weights, held_weights)

    def is_on(self, knob: Knob) -> bool:
        return self._change is not None and knob == self._change.knob

    def _turned(self, knob: Knob, offered: Sequence[Part]) -> Turned:
        change = self._change
        assert change is not None
        where = {"both": torch.ones_like(self.decoding), "prefill": ~self.decoding, "decode": self.decoding}
        amounts = change.amount * where[change.phase].float()
        return Turned(change.parts, amounts[..., None].expand(-1, -1, len(change.parts)))
