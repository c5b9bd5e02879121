"""Applies supposed faults to the reference, and gives what is then left of the engine's error."""

import functools
from collections.abc import Sequence

import torch

from enginegate.contract import Floats
from enginegate.directions import Change, Observation
from enginegate.modeling.direction.batches import Batch, Runner, batches_of
from enginegate.modeling.direction.dials import Changed, Route
from enginegate.modeling.reference.streaming import run_tasks


def errors_under(
    runner: Runner, observations: Sequence[Observation], changes: Sequence[Change | None], hold_routes: bool
) -> list[Floats]:
    """For each change, the centred errors of all observations, as [position, the engine's or the control's, column].

    With `hold_routes`, tokens keep the experts that they have with no change. In a deep mixture, the routes that any
    change flips would otherwise drown a small one. A streamed model is read once for all the changes.
    """
    tried = [None, *changes] if hold_routes and changes[0] else list(changes)
    found: list[dict[int, torch.Tensor]] = [{} for _ in tried]

    def work(number: int, batch: Batch) -> None:
        errors = batch.errors(runner.logits(batch)).cpu()
        for place, own, scored in zip(batch.places, errors, batch.scored.cpu(), strict=True):
            found[number][place] = own[scored]

    tasks = []
    for batch in batches_of(observations, runner.model):
        routes: dict[int, Route] | None = {} if hold_routes else None
        for number, change in enumerate(tried):
            dials = Changed(batch.decoding, change, routes)
            tasks.append(runner.task(batch, dials, functools.partial(work, number, batch)))
    with runner.installed():
        run_tasks(tasks, runner.model.device, runner.model.streamed)
    places = range(len(observations))
    return [torch.cat([own[place] for place in places]).double().numpy() for own in found[-len(changes) :]]
