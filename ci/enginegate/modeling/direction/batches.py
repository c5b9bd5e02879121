"""Runs the reference over batches of observed sequences, for its logits at the tokens that were observed.

Sequences are padded at their end, which no earlier position can see. The gate's errors are centred at each position, so
logits do as well as log-probabilities, and the head need not compute the rest of the vocabulary.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from enginegate.contract import Scorer
from enginegate.directions import Knob, Observation
from enginegate.modeling.direction.dials import Dials
from enginegate.modeling.direction.knobs import Knobs
from enginegate.modeling.loading import rope_limit
from enginegate.modeling.reference.model import ReferenceModel
from enginegate.modeling.reference.noise import Draws
from enginegate.modeling.reference.streaming import Task

BATCH_TOKENS = 768
_MOST_PADDING = 0.15
"""A sequence starts a new batch, if joining the last would make more than this share of it padding."""


class Batch:
    """Some observations with one adapter, as tensors. `places` are their indices among all the observations."""

    def __init__(self, observations: Sequence[Observation], places: Sequence[int], device: torch.device) -> None:
        self.places = places
        members = [observations[place] for place in places]
        self.adapter = members[0].adapter
        length = max(len(member.tokens) for member in members)
        columns = members[0].engine.ids.shape[1]
        tokens = np.zeros((len(members), length), np.int64)
        ids = np.zeros((len(members), length, 2, columns), np.int64)
        logprobs = np.zeros(ids.shape, np.float32)
        scored = np.zeros(tokens.shape, bool)
        decoding = np.zeros(tokens.shape, bool)
        for row, member in enumerate(members):
            end = len(member.tokens)
            start = end - len(member.engine.ids)
            tokens[row] = member.tokens + member.tokens[-1:] * (length - end)
            ids[row, start:end] = np.stack([member.engine.ids, member.control.ids], axis=1)
            logprobs[row, start:end] = np.stack([member.engine.logprobs, member.control.logprobs], axis=1)
            scored[row, start:end] = True
            decoding[row, member.prompt_length :] = True
        self.tokens = torch.from_numpy(tokens).to(device)
        self.ids = torch.from_numpy(ids).to(device)
        """[row, position, the engine's or the control's, column]"""
        self.logprobs = torch.from_numpy(logprobs).to(device)
        self.scored = torch.from_numpy(scored).to(device)
        self.decoding = torch.from_numpy(decoding).to(device)

    def errors(self, logits: torch.Tensor) -> torch.Tensor:
        """The engine's and the control's, centred at each position, and 0 where there are no scores."""
        errors = self.logprobs - logits.detach()
        return (errors - errors.mean(dim=-1, keepdim=True)) * self.scored[..., None, None]


def batches_of(observations: Sequence[Observation], model: ReferenceModel) -> list[Batch]:
    """Past its limit, a scaled rotary embedding depends on the batch's length, so such a sequence goes alone."""
    limit = rope_limit(model.model.config)

    def kind(place: int) -> tuple[str, int, int]:
        observation = observations[place]
        length = len(observation.tokens)
        return str(observation.adapter), observation.engine.ids.shape[1], length if limit and length > limit else 0

    groups: list[list[int]] = []
    for _, places in itertools.groupby(sorted(range(len(observations)), key=kind), kind):
        groups.append([])
        for place in sorted(places, key=lambda place: -len(observations[place].tokens)):
            lengths = [len(observations[member].tokens) for member in (*groups[-1], place)]
            padded = len(lengths) * lengths[0]
            if groups[-1] and (padded > BATCH_TOKENS or sum(lengths) < (1 - _MOST_PADDING) * padded):
                groups.append([])
            groups[-1].append(place)
    return [Batch(observations, places, model.device) for places in groups]


class Runner:
    """One model with its knobs, through which batches may take turns."""

    batch: Batch
    """The one that is running."""

    def __init__(self, model: ReferenceModel, scorer: Scorer) -> None:
        self.model = model
        self._scorer = scorer
        self._knobs = Knobs(model.model)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        head = self.model.model.get_output_embeddings()
        narrow = functools.partial(self._observed_logits, head, head.forward)
        with self._knobs.installed(), mock.patch.object(head, "forward", narrow):
            yield

    @contextlib.contextmanager
    def conditions(self, batch: Batch, dials: Dials) -> Iterator[None]:
        """What must be on while this batch runs. Only a knob that collects a gradient makes torch keep a graph."""
        self.batch = batch
        self._knobs.dials = dials
        with torch.enable_grad(), self.model.conditions(self._scorer, batch.adapter, Draws(())):
            yield

    def task(self, batch: Batch, dials: Dials, work: Callable[[], None]) -> Task:
        """Each batch is a kind of its own, since its experts must not be shared with a batch that has other dials."""
        conditions = functools.partial(self.conditions, batch, dials)
        return Task(units=self.model.units, work=work, conditions=conditions, kind=id(dials))

    def logits(self, batch: Batch) -> torch.Tensor:
        """At the batch's `ids`. It must be called under the batch's conditions."""
        logits = self.model.batch_logits(batch.tokens, batch.adapter).float().view(batch.ids.shape)
        amount = self._knobs.dials.amount(Knob("temperature", None, "logits"))
        return logits if amount is None else logits * (1 + amount[..., None])

    def _observed_logits(self, head: Any, forward: Callable[..., torch.Tensor], hidden: torch.Tensor) -> torch.Tensor:
        ids = self.batch.ids.flatten(2)
        if type(head) is not nn.Linear:
            return forward(hidden).gather(2, ids)
        distinct, columns = ids.unique(return_inverse=True)
        bias = None if head.bias is None else head.bias[distinct]
        return functional.linear(hidden, head.weight[distinct], bias).gather(2, columns)
