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
from enginegate.contract import Tokens
from enginegate.modeling import export
from enginegate.modeling.linears import is_linear, is_router
from enginegate.modeling.reference.simulation import Rounding
from enginegate.plan.settings import Dtype

FLOAT32_JITTER = 2.0**-20
"""Eight units in the last place. Without it a float32 control would be the reference itself."""
ROUNDING_JITTER = 2.0**-11
"""Applied before activations are quantized. Hopper's FP8 kernels sum with about 13 bits."""
_ROUTING_JUMP = 0.1
"""A slight push has changed the routing if it moves an expert's weight, or a block's output, by this share."""


@contextlib.contextmanager
def control_noise(model: Any, dtype: Dtype, rounding: Rounding, tokens: Tokens) -> Iterator[None]:
    """Jitter activations before they are quantized and, in float32, the output of each linear layer."""
    generators: dict[torch.device, torch.Generator] = {}

    def jitter(values: torch.Tensor, deviation: float) -> torch.Tensor:
        if values.device not in generators:
            # Seeded by the sequence, so its score never depends on what was scored before.
            seed = zlib.crc32(str(tokens).encode())
            generators[values.device] = torch.Generator(values.device).manual_seed(seed)
        reach = deviation * 3**0.5  # of a uniform distribution with that standard deviation
        factors = torch.empty_like(values).uniform_(1 - reach, 1 + reach, generator=generators[values.device])
        return values * factors

    def jitter_output(module: nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        return jitter(output, FLOAT32_JITTER)

    def jitter_before_rounding(name: str, values: torch.Tensor, *_: Any) -> torch.Tensor:
        return jitter(values, ROUNDING_JITTER)

    with contextlib.ExitStack() as hooks:
        if dtype == "float32":
            for name, module in model.named_modules():
                if is_linear(module) and layer_of(name) is not None:
                    hooks.enter_context(module.register_forward_hook(jitter_output))
        rounding.before = jitter_before_rounding
        try:
            yield
        finally:
            rounding.before = None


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


@contextlib.contextmanager
def flipped_ties(model: Any, near_tie: float) -> Iterator[None]:
    """Route each token the other way where two experts' scores are within the share `near_tie` of their spread."""
    with contextlib.ExitStack() as hooks:
        for router in filter(is_router, model.modules()):
            hooks.enter_context(router.register_forward_hook(functools.partial(_flip_ties, near_tie)))
        for block in model.modules():
            # transformers 4 has no router module: a block picks its experts from a plain linear layer's output.
            if isinstance(getattr(block, "experts", None), nn.ModuleList) and is_linear(getattr(block, "gate", block)):
                hooks.enter_context(block.register_forward_hook(functools.partial(_flip_block_ties, near_tie)))
        yield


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
