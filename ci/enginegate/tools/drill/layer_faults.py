"""Draws defects of one layer that are not a plain gain, to count how often the gates name the right block."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from enginegate.artifacts.miniatures import miniature_config
from enginegate.artifacts.sources import shape_of
from enginegate.plan.schema import Model
from enginegate.plan.settings import Settings
from enginegate.plan.shape import Shape
from enginegate.tools.drill.catalogue import MODELS
from enginegate.tools.drill.trial import Place, Trial

_MIXTURES = ("mini-mixtral", "mini-qwen3_moe", "mini-deepseek_v3")
_ACTIVATIONS = ("gelu", "relu")
_WINDOWS = (4, 8, 16, 32, 64, 128)
_SCALE_FACTORS = (0.5, 0.7, 0.8, 0.9, 1.1, 1.25, 1.4, 2.0)
_TILES = (2, 4, 8, 16)
"""Into how many tiles an MLP's neurons are cut, of which one is lost."""
_EXPERT_GAINS = (0.5, 0.75, 1.25, 1.5, 2.0)


@dataclass(frozen=True)
class _Fault:
    """A defect in words, the function of `faults.layers` that plants it, and what that takes after the layer."""

    text: str
    function: str
    arguments: tuple[object, ...]


def _head_lost(shape: Shape, draw: random.Random) -> _Fault:
    head = draw.randrange(shape.heads)
    return _Fault(f"Head {head} is lost", "heads_lost", ((head,),))


def _heads_lost(shape: Shape, draw: random.Random) -> _Fault:
    count = draw.randint(2, shape.heads // 2)
    heads = tuple(sorted(draw.sample(range(shape.heads), count)))
    return _Fault(f"Heads {', '.join(map(str, heads))} are lost", "heads_lost", (heads,))


def _heads_swapped(shape: Shape, draw: random.Random) -> _Fault:
    first, second = _pair(shape.heads, draw)
    return _Fault(f"The results of heads {first} and {second} are swapped", "heads_swapped", (first, second))


def _queries_swapped(shape: Shape, draw: random.Random) -> _Fault:
    first, second = _pair(shape.heads, draw)
    return _Fault(f"The queries of heads {first} and {second} are swapped", "queries_swapped", (first, second))


def _window(shape: Shape, draw: random.Random) -> _Fault:
    width = draw.choice(_WINDOWS)
    return _Fault(f"It sees only the last {width} tokens", "window", (width,))


def _attention_scale(shape: Shape, draw: random.Random) -> _Fault:
    factor = draw.choice(_SCALE_FACTORS)
    return _Fault(f"The softmax scale is {factor:g} of what it should be", "attention_scale", (factor,))


def _activation(shape: Shape, draw: random.Random) -> _Fault:
    name = draw.choice(_ACTIVATIONS)
    return _Fault(f"The activation is {name}", "activation", (name,))


def _neurons_lost(shape: Shape, draw: random.Random) -> _Fault:
    tiles = draw.choice(_TILES)
    width = shape.intermediate // tiles
    start = draw.randrange(tiles) * width
    return _Fault(f"{width} of {shape.intermediate} neurons are lost", "neurons_lost", (start, start + width))


def _expert_zeroed(shape: Shape, draw: random.Random) -> _Fault:
    expert = draw.randrange(shape.experts)
    return _Fault(f"Expert {expert} is zeroed", "expert_gain", (expert, 0.0))


def _expert_scaled(shape: Shape, draw: random.Random) -> _Fault:
    expert = draw.randrange(shape.experts)
    gain = draw.choice(_EXPERT_GAINS)
    return _Fault(f"Expert {expert}'s output is {gain:g} of what it should be", "expert_gain", (expert, gain))


def _experts_swapped(shape: Shape, draw: random.Random) -> _Fault:
    first, second = _pair(shape.experts, draw)
    return _Fault(f"Experts {first} and {second} are swapped", "experts_swapped", (first, second))


def _pair(count: int, draw: random.Random) -> list[int]:
    return sorted(draw.sample(range(count), 2))


@dataclass(frozen=True)
class _Kind:
    """One kind of defect: the block that it is in, and how its size is drawn."""

    block: str
    draw: Callable[[Shape, random.Random], _Fault]
    needs_experts: bool = False


KINDS = {
    "head_lost": _Kind("attention", _head_lost),
    "activation": _Kind("mlp", _activation),
    "heads_swapped": _Kind("attention", _heads_swapped),
    "expert_zeroed": _Kind("mlp", _expert_zeroed, needs_experts=True),
    "window": _Kind("attention", _window),
    "neurons_lost": _Kind("mlp", _neurons_lost),
    "attention_scale": _Kind("attention", _attention_scale),
    "expert_scaled": _Kind("mlp", _expert_scaled, needs_experts=True),
    "queries_swapped": _Kind("attention", _queries_swapped),
    "experts_swapped": _Kind("mlp", _experts_swapped, needs_experts=True),
    "heads_lost": _Kind("attention", _heads_lost),
}


def layer_runs(dense_model: str, count: int, seed: int) -> Iterator[Trial]:
    """The kinds in turn, each at a seeded place and of a seeded size. Run n is the same whatever the count."""
    names = list(KINDS)
    for number in range(count):
        name = names[number % len(names)]
        kind = KINDS[name]
        draw = random.Random(f"{seed} layers {number}")
        model_name = draw.choice(_MIXTURES) if kind.needs_experts else dense_model
        model = MODELS[model_name]
        shape = shape_of(model)
        first_layer = _first_with_experts(model) if kind.needs_experts else 0
        layer = draw.randrange(first_layer, shape.layers)
        fault = kind.draw(shape, draw)
        yield Trial(
            name=f"{name}-{number:02}",
            defect=fault.text,
            model_name=model_name,
            model=model,
            settings=Settings(dtype="bfloat16"),
            alteration=f"enginegate.tools.drill.faults.layers:{fault.function}",
            arguments=(layer, *fault.arguments),
            place=Place(layer, kind.block),
            series="layers",
            seed=draw.randrange(2**31),
        )


def _first_with_experts(miniature: Model) -> int:
    return int(miniature_config(str(miniature.miniature)).get("first_k_dense_replace", 0))
