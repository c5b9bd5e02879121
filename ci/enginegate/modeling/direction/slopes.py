"""Takes the slope of the engine's and the control's error along every knob at once. Start at `slopes_of`.

The gradient of (error times logits) by a knob is the error's product with that knob's direction. So one backward pass
gives it for every knob and position. A second does so for the control's error, and a third, for random numbers, gives
each direction's size.
"""

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from transformers import Cache

from enginegate.contract import Floats
from enginegate.directions import PHASES, Direction, Kind, Knob, Observation, Part, Slopes
from enginegate.modeling.direction.batches import Batch, Runner, batches_of
from enginegate.modeling.direction.dials import AtZero
from enginegate.modeling.loading import text_layers
from enginegate.modeling.reference.streaming import run_tasks

_LEAST_ERROR = 1e-4
"""In nats. It keeps a position at which both errors are almost 0 from taking all the weight."""
_CANCELLING: tuple[Kind, ...] = ("rotary speed", "rotary base")
"""What these do to a query is nearly undone by what they do to its keys, since only the distance counts."""


@dataclass(frozen=True)
class _Call:
    """What a layer was given. The hidden states wait in the host's memory."""

    hidden: torch.Tensor
    inputs: tuple[Any, ...]
    named: dict[str, Any]


class _Backward:
    """One batch on its way back through the model, and what its knobs have collected so far."""

    def __init__(self, batch: Batch, dials: AtZero) -> None:
        self.batch = batch
        self.dials = dials
        self.calls: dict[nn.Module, _Call] = {}
        self.hidden: torch.Tensor | None = None
        """Where the graph was cut, if it was."""
        self.upstream: list[torch.Tensor] = []
        """The three gradients at the output of what comes next on the way back."""
        self.gradients: dict[Knob, torch.Tensor] = {}
        """[which of the three, row, position, part]"""
        self.parts: dict[Knob, Sequence[Part]] = {}
        self.log_ratios: list[float] = []

    def start(self, runner: Runner) -> None:
        """Run the model, and go back as far as the graph reaches."""
        logits = runner.logits(self.batch)
        errors = self.batch.errors(logits)
        sizes = (errors.square().mean(dim=-1).sqrt() + _LEAST_ERROR).log()
        self.log_ratios = ((sizes[..., 0] - sizes[..., 1]).sum(dim=1) / self.batch.scored.sum(dim=1)).tolist()
        self.upstream = self._weighted(errors)
        self.go_back(logits)

    def go_back(self, output: torch.Tensor) -> None:
        used = self.dials.used
        leaves = [turned.amounts for turned in used.values()]
        if self.hidden is not None:
            leaves.append(self.hidden)
        with _quick_products():
            found = [
                torch.autograd.grad(output, leaves, gradient, retain_graph=True, materialize_grads=True)
                for gradient in self.upstream
            ]
        for place, (knob, turned) in enumerate(used.items()):
            self.parts[knob] = turned.parts
            self.gradients[knob] = self.gradients.get(knob, 0) + torch.stack([each[place] for each in found]).cpu()
        if self.hidden is not None:
            self.upstream = [each[-1] for each in found]
        self.hidden = None
        used.clear()

    def _weighted(self, errors: torch.Tensor) -> list[torch.Tensor]:
        """A position's weight falls with the square of its errors, so a few noisy ones cannot drown the rest."""
        batch = self.batch
        noise = errors.square().mean(dim=(2, 3), keepdim=True) + _LEAST_ERROR**2
        weights = batch.scored[..., None, None] / noise
        generator = torch.Generator().manual_seed(int(batch.tokens.sum()))
        random = torch.randn(errors.shape, generator=generator).to(errors.device)
        random -= random.mean(dim=-1, keepdim=True)
        of_engine, of_control = torch.eye(2, device=errors.device)[:, :, None]
        return [errors * weights * of_engine, errors * weights * of_control, random * weights.sqrt() * of_engine]


def slopes_of(
    runner: Runner,
    observations: Sequence[Observation],
    fine: bool,
    left_out: Collection[Kind],
    keep_graph: bool,
    room: float,
) -> Slopes:
    """With `keep_graph`, a batch's whole graph is held at once. Without, each layer is computed a second time.

    `room` is how many bytes a streamed layer's experts may then take.
    """
    batches = batches_of(observations, runner.model)
    passes = [_Backward(batch, AtZero(batch.decoding, fine, left_out)) for batch in batches]
    tasks = [runner.task(one.batch, one.dials, functools.partial(one.start, runner)) for one in passes]
    with runner.installed():
        if keep_graph:
            run_tasks(tasks, runner.model.device, streamed=False)
        else:
            layers = text_layers(runner.model.model)
            with _recording_calls(runner, list(layers.values()), passes):
                run_tasks(tasks, runner.model.device, runner.model.streamed)
            for layer in runner.model.units.each_widened(list(reversed(layers.values())), runner.model.device, room):
                for one in passes:
                    _back_through(layer, runner, one)
    return _summed(passes, len(observations))


@contextlib.contextmanager
def _recording_calls(runner: Runner, layers: Sequence[nn.Module], passes: Sequence[_Backward]) -> Iterator[None]:
    """Keep what each layer is given, with the knobs off. After the last layer, start a graph and switch them on."""
    by_batch = {one.batch: one for one in passes}

    def record(layer: nn.Module, inputs: tuple[Any, ...], named: dict[str, Any]) -> None:
        others = dict(named)
        hidden = inputs[0] if inputs else others.pop("hidden_states")
        by_batch[runner.batch].calls[layer] = _Call(hidden.detach().cpu(), inputs[1:], others)

    def cut(layer: nn.Module, inputs: Any, output: Any) -> Any:
        one = by_batch[runner.batch]
        one.dials.on = True
        one.hidden = _first(output).detach().requires_grad_()
        return (one.hidden, *output[1:]) if isinstance(output, tuple | list) else one.hidden

    with contextlib.ExitStack() as stack:
        for one in passes:
            one.dials.on = False
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(record, with_kwargs=True))
        stack.enter_context(layers[-1].register_forward_hook(cut))
        yield


def _back_through(layer: nn.Module, runner: Runner, one: _Backward) -> None:
    call = one.calls.pop(layer)
    # A recurrent layer would take the state that it left in the cache for that of earlier tokens.
    inputs, named = tree_map_only(Cache, lambda _: runner.model.new_cache(), (call.inputs, call.named))
    with runner.conditions(one.batch, one.dials):
        one.hidden = call.hidden.to(runner.model.device).requires_grad_()
        one.go_back(_first(layer(one.hidden.clone(), *inputs, **named)))


def _summed(passes: Sequence[_Backward], sequences: int) -> Slopes:
    """Add up the positions of each sequence and phase."""
    every = (Direction(knob, part) for one in passes for knob, parts in one.parts.items() for part in parts)
    directions = sorted(set(every), key=str)
    columns = {direction: column for column, direction in enumerate(directions)}
    sums = np.zeros((3, sequences, len(PHASES), len(directions)))
    squares = np.zeros_like(sums)
    scored = np.zeros((sequences, len(PHASES)))
    log_ratios = np.zeros(sequences)
    for one in passes:
        decoding = one.batch.decoding.cpu()
        phases = torch.stack([torch.ones_like(decoding), ~decoding, decoding], dim=1).double()
        scored[one.batch.places] = (phases * one.batch.scored.cpu()[:, None]).sum(dim=-1).numpy()
        log_ratios[one.batch.places] = one.log_ratios
        # Most sequences begin with the same token, and so share all that rounding does to it.
        phases[:, :, 0] = 0
        own = [columns[Direction(knob, part)] for knob, parts in one.parts.items() for part in parts]
        gradients = torch.cat([one.gradients[knob] for knob in one.parts], dim=-1).double()
        where = np.ix_(range(3), one.batch.places, range(len(PHASES)), own)
        sums[where] = (phases @ gradients).numpy()
        squares[where] = (phases @ gradients.square()).numpy()
    _allow_for_cancelling(directions, sums, squares)
    return Slopes(
        directions=directions,
        engine=sums[0],
        control=sums[1],
        engine_scatter=squares[0],
        control_scatter=squares[1],
        information=squares[2],
        scored=scored,
        log_ratios=log_ratios,
    )


def _allow_for_cancelling(directions: Sequence[Direction], sums: Floats, squares: Floats) -> None:
    """Shrink, in place, the squares of knobs whose positions cancel. They can be 200 times the square of the sum.

    The pass of random numbers shows by how much. That is a noisy measure, so the knobs of single layers share one.
    """
    groups: dict[tuple[Kind, bool], list[int]] = {}
    for column, direction in enumerate(directions):
        knob = direction.knob
        if knob.kind in _CANCELLING:
            groups.setdefault((knob.kind, knob.layer is None), []).append(column)
    for columns in groups.values():
        together = np.square(sums[2][..., columns]).sum(axis=(0, 2))
        apart = squares[2][..., columns].sum(axis=(0, 2))
        share_left = np.divide(together, apart, out=np.ones_like(apart), where=apart > 0)
        squares[..., columns] *= share_left[:, None]


@contextlib.contextmanager
def _quick_products() -> Iterator[None]:
    """Gradients need far fewer digits than the scores do, and TF32 is several times faster."""
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def _first(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) else output
