"""Runs many sequences through models that do not fit, and reads each layer once for them all. Start at `run_together`.

Each sequence runs transformers' own forward pass, as a coroutine that waits at the door of every *unit*: a decoder
layer, the embedding or the head. When all are waiting, the unit is read and widened, every sequence passes through it,
and it is dropped. Sequences also wait for a layer's experts, which are read a group at a time.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

import greenlet
import torch
from torch import nn

from enginegate.modeling.deferred import Deferred, Held, at_hand, widen
from enginegate.modeling.reference.reading import Reading, in_turn
from enginegate.modeling.routed import Routing, SeparateExperts
from enginegate.modeling.weights.stored import Part

T = TypeVar("T")
_GROUP_BYTES = 2**28
"""Experts are read in groups of about this size, as stored."""


class Units:
    """The units of one deferred model, in the order in which it defines them."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = dict(_find_units(model, ""))
        self.names = list(self.modules)
        self.positions = {name: position for position, name in enumerate(self.names)}

    def make_sequences_wait(self) -> None:
        """Outside `run_together` nothing waits, and each weight is read whenever it is used."""
        for name, unit in self.modules.items():
            unit.register_forward_pre_hook(functools.partial(_wait_for_unit, name))
            for experts in _experts_in(unit):
                experts.serve = functools.partial(_wait_for_experts, experts)

    def widen_all(self, device: torch.device) -> None:
        """Read every unit for good, for a model that does fit."""
        pieces: list[nn.Module] = []
        for unit in self.modules.values():
            pieces += [expert for experts in _experts_in(unit) for expert in experts.each]
            pieces.append(unit)
        for piece, held in zip(pieces, in_turn([_parts_of(piece) for piece in pieces], device), strict=True):
            widen(piece, held)

    def each_widened(self, layers: Sequence[nn.Module], device: torch.device, room: float) -> Iterator[nn.Module]:
        """Yields each layer while its weights are on the device.

        As many of its experts as fit in `room` bytes wait there as they are stored. Any others are read at each use.
        """
        for layer, held in zip(layers, in_turn([_parts_of(layer) for layer in layers], device), strict=True):
            with _widened(layer, held), at_hand(Reading(_expert_parts(layer, room), device).result()):
                yield layer


@dataclass(kw_only=True, eq=False)
class Task:
    """One sequence's work on one model."""

    units: Units
    work: Callable[[], None]
    conditions: Callable[[], AbstractContextManager[object]]
    """What must be on while this task runs, and off while others do: its adapter and its noise."""
    kind: Hashable
    """Tasks of one model and kind have the same conditions, so their tokens may go through an expert together."""
    seconds: float = 0.0


class _Running(greenlet.greenlet):  # type: ignore[misc]
    """A task that has started, and what it is waiting for."""

    def __init__(self, task: Task) -> None:
        super().__init__(task.work)
        self.task = task
        self.unit = ""
        """The one that it is about to enter, or is in."""
        self.experts: SeparateExperts | None = None
        self.tensors: tuple[torch.Tensor, ...] = ()
        """What it has for the experts, and then what they gave."""

    def resume(self) -> None:
        started = time.monotonic()
        with self.task.conditions():
            self.switch()
        self.task.seconds += time.monotonic() - started

    def wait(self) -> None:
        assert self.parent is not None
        self.parent.switch()


@torch.no_grad()
def run_tasks(tasks: Sequence[Task], device: torch.device, streamed: bool) -> None:
    """Do all the tasks: together if their model is streamed, and otherwise one after another."""
    if streamed:
        run_together(tasks, device)
        return
    for task in tasks:
        started = time.monotonic()
        with task.conditions():
            task.work()
        task.seconds += time.monotonic() - started


@torch.no_grad()
def run_together(tasks: Sequence[Task], device: torch.device) -> None:
    """Do all the tasks. At each unit, models take their turns in the order of their first tasks."""
    waiting = [_Running(task) for task in tasks]
    try:
        for running in waiting:
            running.resume()
        ahead: dict[str, Reading] = {}
        while waiting := [running for running in waiting if not running.dead]:
            hindmost = min(waiting, key=lambda running: running.task.units.positions.get(running.unit, 0))
            _pass_unit(hindmost.unit, waiting, ahead, device)
    finally:
        for running in waiting:
            running.throw()  # after an error, this frees the hidden states of the others


def _pass_unit(name: str, waiting: Sequence[_Running], ahead: dict[str, Reading], device: torch.device) -> None:
    """Take the tasks that wait at a unit through it. `ahead` holds the reading of the unit that is expected next."""
    here = [running for running in waiting if running.unit == name]
    models = list(dict.fromkeys(running.task.units for running in here))

    def start_reading(unit: str) -> Reading:
        modules = [units.modules[unit] for units in models if unit in units.modules]
        return Reading((part for module in modules for part in _parts_of(module)), device)

    reading = ahead.pop(name, None) or start_reading(name)
    ahead.clear()
    following = models[0].positions.get(name, 0) + 1
    for unit in models[0].names[following : following + 1]:
        ahead[unit] = start_reading(unit)
    held = reading.result()

    while here:
        _serve_experts([running for running in here if running.experts], device)
        for units, own in _grouped(here, lambda running: running.task.units):
            with _widened(units.modules.get(name, nn.Module()), held):
                for running in own:
                    running.resume()
        here = [running for running in here if running.unit == name and not running.dead]


def _serve_experts(waiting: Sequence[_Running], device: torch.device) -> None:
    """Read each expert that any token chose, and pass through it the tokens of all sequences and all models."""
    batches = [
        _Batch(members) for _, members in _grouped(waiting, lambda running: (running.experts, running.task.kind))
    ]
    groups: list[list[int]] = []
    parts: list[set[Part]] = []
    for index in sorted({index for batch in batches for index in batch.routing.choices}):
        if not groups or sum(part.nbytes for part in parts[-1]) >= _GROUP_BYTES:
            groups.append([])
            parts.append(set())
        groups[-1].append(index)
        for experts in {batch.experts for batch in batches}:
            parts[-1].update(_parts_of(experts.each[index]))
    for group, held in zip(groups, in_turn(parts, device), strict=True):
        for batch in batches:
            batch.add(group, held)
    for batch in batches:
        batch.hand_back()


class _Batch:
    """The tokens of the tasks that wait, under the same conditions, for one layer's experts."""

    def __init__(self, members: Sequence[_Running]) -> None:
        assert members[0].experts is not None
        self.experts = members[0].experts
        self._members = members
        columns = zip(*(running.tensors for running in members), strict=True)
        self.routing = Routing(*(torch.cat(column) for column in columns))

    def add(self, group: Sequence[int], held: Held) -> None:
        task = self._members[0].task
        started = time.monotonic()
        with task.conditions():
            for index in group:
                if index in self.routing.choices:
                    with _widened(self.experts.each[index], held):
                        self.routing.add(index, self.experts.each[index])
        task.seconds += time.monotonic() - started

    def hand_back(self) -> None:
        outputs = self.routing.result().split([len(running.tensors[0]) for running in self._members])
        for running, output in zip(self._members, outputs, strict=True):
            running.experts = None
            running.tensors = (output,)


def _wait_for_unit(name: str, *_: Any) -> None:
    running = greenlet.getcurrent()
    if isinstance(running, _Running):
        running.unit = name
        running.wait()


def _wait_for_experts(experts: SeparateExperts, *tensors: torch.Tensor) -> torch.Tensor:
    running = greenlet.getcurrent()
    if not isinstance(running, _Running):
        return experts.compute(*tensors)
    running.experts = experts
    running.tensors = tensors
    running.wait()
    (output,) = running.tensors
    running.tensors = ()
    return output


def _grouped(things: Iterable[_Running], key: Callable[[_Running], T]) -> Iterable[tuple[T, list[_Running]]]:
    groups: dict[T, list[_Running]] = {}
    for thing in things:
        groups.setdefault(key(thing), []).append(thing)
    return groups.items()


def _find_units(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """The members of the outermost lists of layers, and whatever else has a matrix of its own."""
    for name, child in module.named_children():
        has_layers = any(isinstance(inner, nn.ModuleList) for inner in child.modules())
        has_matrix = any(isinstance(parameter, Deferred) for parameter in child.parameters(recurse=False))
        if isinstance(module, nn.ModuleList) or (has_matrix and not has_layers):
            yield prefix + name, child
        else:
            yield from _find_units(child, f"{prefix}{name}.")


def _experts_in(module: nn.Module) -> list[SeparateExperts]:
    return [inner for inner in module.modules() if isinstance(inner, SeparateExperts)]


def _deferred_parameters(module: nn.Module) -> Iterator[tuple[nn.Module, str, Deferred]]:
    """Each with the module that has it and its name there, and without those of separate experts."""
    for name, parameter in module._parameters.items():
        if isinstance(parameter, Deferred):
            yield module, name, parameter
    for child in module.children():
        if not isinstance(child, SeparateExperts):
            yield from _deferred_parameters(child)


def _parts_of(module: nn.Module) -> list[Part]:
    return [part for _, _, parameter in _deferred_parameters(module) for part in parameter.parts()]


def _expert_parts(layer: nn.Module, room: float) -> Iterator[Part]:
    """The stored tensors of a layer's separate experts, until they fill the room."""
    parts = (part for experts in _experts_in(layer) for expert in experts.each for part in _parts_of(expert))
    for part in dict.fromkeys(parts):
        room -= part.nbytes
        if room < 0:
            return
        yield part


@contextlib.contextmanager
def _widened(module: nn.Module, held: Held) -> Iterator[None]:
    """Give a module's deferred parameters their values while the context lasts."""
    deferred: list[tuple[nn.Module, str, Any]] = list(_deferred_parameters(module))
    try:
        for owner, name, parameter in deferred:
            owner._parameters[name] = nn.Parameter(parameter.value(held), requires_grad=False)
        yield
    finally:
        for owner, name, parameter in deferred:
            owner._parameters[name] = parameter
