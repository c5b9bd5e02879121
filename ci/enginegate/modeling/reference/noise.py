"""What makes a control differ from the reference, beyond running at the case's precision.

A correct engine sums in another order. Where that alone could move the output far, because a value sits on a
rounding boundary or two experts nearly tie, the control must be able to move as far.
"""

import contextlib
import functools
import zlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn

from enginegate.artifacts.model_files import layer_of
from enginegate.contract import Scorer, Tokens
from enginegate.modeling import export
from enginegate.modeling.linears import is_linear, is_router
from enginegate.modeling.reference import sparse
from enginegate.modeling.reference.simulation import Rounding

FLOAT32_JITTER = 2.0**-20
"""Eight units in the last place. Without it a float32 control would be the reference itself."""
ROUNDING_JITTER = 2.0**-11
"""Applied before activations are quantized. Hopper's FP8 kernels sum with about 13 bits."""
_ROUTING_JUMP = 0.1
"""A slight push has changed the routing if it moves an expert's weight, or a block's output, by this share."""


class Draws:
    """One sequence's random numbers. They are seeded by its tokens, and so not by what was scored before it."""

    def __init__(self, tokens: Tokens) -> None:
        self._seed = zlib.crc32(str(tokens).encode())
        self._generator: torch.Generator | None = None

    def jitter(self, values: torch.Tensor, deviation: float) -> torch.Tensor:
        if self._generator is None:
            self._generator = torch.Generator(values.device).manual_seed(self._seed)
        reach = deviation * 3**0.5  # of a uniform distribution with that standard deviation
        return values * torch.empty_like(values).uniform_(1 - reach, 1 + reach, generator=self._generator)


class Noise:
    """Hooks on one model, which add the noise of whichever scorer is `applied`."""

    def __init__(self, model: Any, rounding: Rounding) -> None:
        self._rounding = rounding
        self._draws = Draws(())
        self._jitters = False
        self._near_tie = 0.0
        for name, module in model.named_modules():
            if is_router(module):
                module.register_forward_hook(self._flip_router, with_kwargs=True)
            elif sparse.is_indexer(module):
                module.register_forward_hook(self._flip_indexer, with_kwargs=True)
            elif is_linear(module) and layer_of(name) is not None and model.dtype == torch.float32:
                module.register_forward_hook(self._jitter_output)
            elif _routes_by_itself(module):
                module.register_forward_hook(self._flip_block)

    @contextlib.contextmanager
    def applied(self, scorer: Scorer, draws: Draws) -> Iterator[None]:
        """A control jitters activations before they are quantized and, in float32, each linear layer's output."""
        self._draws = draws
        self._jitters = scorer.control
        self._near_tie = scorer.near_tie
        self._rounding.enabled = not scorer.weights_only
        self._rounding.dynamic = scorer.control or scorer.round_to_nearest
        self._rounding.before = self._jitter_before_rounding if scorer.control else None
        try:
            with rounded_queries() if scorer.rounds_queries else contextlib.nullcontext():
                yield
        finally:
            self._jitters = False
            self._near_tie = 0.0
            self._rounding.before = None

    def _jitter_output(self, module: nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        return self._draws.jitter(output, FLOAT32_JITTER) if self._jitters else output

    def _jitter_before_rounding(self, name: str, values: torch.Tensor, *_: Any) -> torch.Tensor:
        return self._draws.jitter(values, ROUNDING_JITTER)

    def _flip_router(self, router: Any, inputs: Any, named: Any, output: Any) -> Any:
        """Route each token the other way where two experts' scores are within a small share of their spread."""
        if not self._near_tie or not isinstance(output, tuple):
            return output
        if _ranks_by_its_matrix(router, inputs, named, output):
            return _flip_ties(self._near_tie, router, inputs, output)
        route = functools.partial(_route, router, inputs[1:], named)
        return _flip_by_trial(route, inputs[0], self._draws.jitter(inputs[0], self._near_tie), output)

    def _flip_indexer(self, indexer: Any, inputs: Any, named: Any, output: Any) -> Any:
        if not self._near_tie:
            return output
        jitter = functools.partial(self._draws.jitter, deviation=min(self._near_tie, sparse.MOST_PUSH))
        return sparse.flipped_choices(indexer, inputs, named, output, jitter)

    def _flip_block(self, block: Any, inputs: Any, output: Any) -> Any:
        return _flip_block_ties(self._near_tie, block, inputs, output) if self._near_tie else output


@contextlib.contextmanager
def rounded_queries() -> Iterator[None]:
    """Round attention's queries to FP8.

    Fused attention is the one place where every architecture hands over its queries, after any rotation.
    """
    attend = nn.functional.scaled_dot_product_attention

    def attend_in_fp8(query: torch.Tensor, *others: Any, **options: Any) -> torch.Tensor:
        rounded = export.rounded(query.float(), query.new_ones((), dtype=torch.float32), "fp8")
        return attend(rounded.to(query.dtype), *others, **options)

    with mock.patch.object(nn.functional, "scaled_dot_product_attention", attend_in_fp8):
        yield


def _routes_by_itself(block: Any) -> bool:
    """transformers 4 has no router module: a block picks its experts from a plain linear layer's output."""
    has_list = isinstance(getattr(block, "experts", None), nn.ModuleList)
    return has_list and is_linear(getattr(block, "gate", block)) and hasattr(block, "top_k")


def _ranks_by_its_matrix(router: Any, inputs: Any, named: Any, output: tuple[Any, ...]) -> bool:
    """Whether the router is of the usual kind, with no bias that would put its experts in another order."""
    tensors = [name for name, _ in (*router.named_parameters(), *router.named_buffers())]
    is_usual = len(output) == 3 and output[2].dtype == torch.int64 and output[1].shape == output[2].shape
    return is_usual and tensors == ["weight"] and len(inputs) == 1 and not named


def _route(router: Any, other_inputs: Any, named: Any, hidden: torch.Tensor) -> Any:
    return router.forward(hidden, *other_inputs, **named)


def _flip_by_trial(route: Any, hidden: torch.Tensor, jittered: torch.Tensor, output: tuple[Any, ...]) -> Any:
    """For any router: push its input a little in one random direction, and in the opposite one."""
    tokens = hidden.numel() // hidden.shape[-1]
    if not all(isinstance(part, torch.Tensor) and part.ndim == 2 and len(part) == tokens for part in output):
        return output
    result = output
    for pushed in (jittered, 2 * hidden - jittered):
        other = route(pushed)
        flip = (_choices(other) != _choices(output)).any(dim=-1, keepdim=True)
        result = tuple(torch.where(flip, new, old) for new, old in zip(other, result, strict=True))
    return result


def _choices(output: tuple[torch.Tensor, ...]) -> torch.Tensor:
    """Each token's experts, from a router that lists them or that gives the others a weight of 0."""
    for part in output:
        if not part.is_floating_point():
            return part.sort(dim=-1).values
    return output[0] != 0


def _flip_ties(near_tie: float, router: Any, inputs: tuple[torch.Tensor], output: Any) -> Any:
    """Route each token the other way if a slight push between two of its best experts would."""
    logits, weights, chosen = output
    hidden = inputs[0].reshape(len(logits), -1)
    rows = router.weight.float()
    scores = hidden.float() @ rows.T
    order = scores.argsort(dim=-1, descending=True)
    push = near_tie * scores.std(dim=-1, keepdim=True)

    def dense(weights: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        """Every expert's weight, with 0 for those that were not chosen."""
        return torch.zeros_like(scores).scatter_(1, chosen, weights.float())

    original = dense(weights, chosen)
    for place in range(min(chosen.shape[1], len(rows) - 1)):
        direction = rows[order[:, place + 1]] - rows[order[:, place]]
        step = direction * push / direction.square().sum(dim=-1, keepdim=True)
        for pushed in (hidden + step, hidden - step):
            _, other_weights, other_chosen = router.forward(pushed.to(hidden.dtype))
            other = dense(other_weights, other_chosen)
            weight_jumped = (other - original).abs() > _ROUTING_JUMP
            choice_changed = (other > 0) != (original > 0)
            flip = (weight_jumped | choice_changed).any(dim=-1, keepdim=True)
            weights = torch.where(flip, other_weights, weights)
            chosen = torch.where(flip, other_chosen, chosen)
    return logits, weights, chosen


def _flip_block_ties(near_tie: float, block: Any, inputs: tuple[torch.Tensor], output: Any) -> Any:
    """Like `_flip_ties`, where the routing is out of sight and shows only as a jump in the block's output."""
    original = _first(output)
    result = original
    scores = block.gate(inputs[0].flatten(0, -2)).float()
    order = scores.argsort(dim=-1, descending=True)
    push = near_tie * scores.std(dim=-1, keepdim=True)
    for place in range(min(block.top_k, scores.shape[1] - 1)):
        step = torch.zeros_like(scores).scatter_(1, order[:, place + 1, None], push)
        for pushed in (scores + step, scores - step):
            other = _output_with_scores(block, inputs, pushed)
            change = (other - original).float().norm(dim=-1, keepdim=True)
            jumped = change > _ROUTING_JUMP * original.float().norm(dim=-1, keepdim=True)
            result = torch.where(jumped, other, result)
    return (result, *output[1:]) if isinstance(output, tuple) else result


def _output_with_scores(block: Any, inputs: tuple[torch.Tensor], scores: torch.Tensor) -> Any:
    """What the block would compute if its gate gave these scores."""

    def replace_scores(gate: nn.Module, gate_inputs: Any, output: torch.Tensor) -> torch.Tensor:
        return scores.to(output.dtype).view_as(output)

    with block.gate.register_forward_hook(replace_scores):
        return _first(block.forward(*inputs))


def _first(output: Any) -> Any:
    return output[0] if isinstance(output, tuple) else output
