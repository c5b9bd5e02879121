"""The knobs within attention: its scales, its rotary embedding, its heads and its window."""

from collections.abc import Callable
from typing import Any

import torch

from enginegate.directions import NO_WINDOW, Kind, Knob
from enginegate.modeling.direction.dials import Dials

_WINDOWS = (4, 8, 16, 32, 64, 128, 256)
_FURTHEST_SWAP = 8
"""Heads that are further apart are not tried as a pair, since the pairs grow with the square of the heads."""


def attend(
    dials: Dials,
    layer: int,
    original: Callable[..., Any],
    module: Any,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    attention_mask: Any,
    *others: Any,
    **options: Any,
) -> Any:
    """Stands in for transformers' attention function. It takes heads before positions, and gives them after."""

    def scaled(kind: Kind, states: torch.Tensor) -> torch.Tensor:
        amount = dials.amount(Knob(kind, layer, "attention"))
        if amount is None or states.shape[2] != dials.length:
            return states
        return states * (1 + amount[:, None]).to(states.dtype)

    queries = scaled("attention scale", queries)
    keys = scaled("key scale", keys)
    values = scaled("value scale", values)
    queries = _swapped(dials, Knob("query swap", layer, "attention"), queries.transpose(1, 2)).transpose(1, 2)
    output, *rest = original(module, queries, keys, values, attention_mask, *others, **options)
    if output.shape[:3] != (dials.rows, dials.length, queries.shape[1]):
        return output, *rest

    windows = [NO_WINDOW, *(window for window in _WINDOWS if window < dials.length)]
    if keys.shape[2] == dials.length and (turned := dials.parts(Knob("window", layer, "attention"), windows)):
        plain = output.detach()
        for window, amount in zip(turned.parts, turned.amounts.unbind(-1), strict=True):
            with torch.no_grad():
                other = original(module, queries, keys, values, _mask(window, queries), *others, **options)[0]
            output = output + amount[..., None, None].to(output.dtype) * (other - plain)
    output = _swapped(dials, Knob("output swap", layer, "attention"), output)
    gains = dials.gains(Knob("head", layer, "attention"), output.shape[2])
    if gains is not None:
        output = output * (1 + gains[..., None]).to(output.dtype)
    return output, *rest


def _swapped(dials: Dials, knob: Knob, heads: torch.Tensor) -> torch.Tensor:
    """`heads` is [row, position, head, width]. At 1, the two heads of a pair have changed places."""
    if not dials.is_on(knob):
        return heads
    count = heads.shape[2]
    pairs = [(one, other) for one in range(count) for other in range(one + 1, min(count, one + 1 + _FURTHEST_SWAP))]
    turned = dials.parts(knob, pairs)
    if not turned:
        return heads
    ones, others = torch.tensor(turned.parts, device=heads.device).T
    identity = torch.eye(count, device=heads.device)
    differences = identity[ones] - identity[others]
    mixing = -torch.einsum("rtp,pa,pb->rtab", turned.amounts, differences, differences)
    return heads + mixing.to(heads.dtype) @ heads.detach()


def _mask(window: Any, queries: torch.Tensor) -> torch.Tensor:
    """The additive mask that lets each position see so many tokens, itself included."""
    length = queries.shape[2]
    positions = torch.arange(length, device=queries.device)
    distance = positions[:, None] - positions
    hidden = (distance < 0) | (distance >= (window or length))
    mask = queries.new_zeros(length, length).masked_fill(hidden, torch.finfo(queries.dtype).min)
    return mask[None, None]


def rotated(dials: Dials, layer: int, table: Any) -> Any:
    """A layer's rotary table with other frequencies. It is a pair of cosines and sines, or one complex tensor.

    The angles at position 1 are the frequencies, whatever the family's layout and scaling.
    """
    is_pair = isinstance(table, tuple) and len(table) == 2 and all(isinstance(half, torch.Tensor) for half in table)
    is_complex = isinstance(table, torch.Tensor) and table.is_complex()
    if not (is_pair or is_complex):
        return table
    cosines, sines = table if is_pair else (table.real, table.imag)
    if cosines.ndim != 3 or cosines.shape[1] != dials.length or dials.length < 2:
        return table
    speed = dials.amount(Knob("rotary speed", layer, "attention"))
    base = dials.amount(Knob("rotary base", layer, "attention"))
    if speed is None and base is None:
        return table

    frequencies = torch.atan2(sines[:, 1:2].float(), cosines[:, 1:2].float())
    changed = frequencies
    if speed is not None:
        changed = changed * (1 + speed)
    if base is not None:
        # A change of the base moves the logarithm of each frequency in proportion to that logarithm.
        logarithms = frequencies.abs().log().nan_to_num(neginf=0)
        changed = changed * torch.exp(-base * logarithms / logarithms.min().clamp(max=-1))
    angles = torch.arange(dials.length, device=cosines.device)[:, None] * (changed - frequencies)
    new_cosines = (cosines * angles.cos() - sines * angles.sin()).to(cosines.dtype)
    new_sines = (sines * angles.cos() + cosines * angles.sin()).to(sines.dtype)
    return (new_cosines, new_sines) if is_pair else torch.complex(new_cosines, new_sines)
