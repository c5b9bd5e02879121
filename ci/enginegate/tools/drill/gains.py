"""Runs in which one block's output is too strong or too weak: at seeded places, and up a ladder of sizes."""

import random
from collections.abc import Iterator
from dataclasses import replace

from enginegate.artifacts.sources import shape_of
from enginegate.errors import InputError
from enginegate.plan.settings import Settings
from enginegate.tools.drill.catalogue import MODELS
from enginegate.tools.drill.trial import BLOCK_WORDS, Place, Trial

CHANGE = 0.05
RUNGS = (0.01, 0.02, 0.03, 0.05, 0.1, 0.2, 0.35, 0.5, 1.0)
"""The shares of its output that a block loses on the ladder."""
_LADDERS_FOR_EACH_BLOCK = 2
_SETTINGS = Settings(dtype="bfloat16")


def gain_runs(model_name: str, count: int, seed: int, vllm: bool = False) -> Iterator[Trial]:
    """A gain off by `CHANGE`, up or down, at distinct places. Run n is the same whatever the count and the engine."""
    places = _shuffled_places(model_name, f"{seed} gains")
    if count > len(places):
        raise InputError(f"--gains {count}: {model_name} has only {len(places)} blocks.")
    for number, place in enumerate(places[:count]):
        draw = random.Random(f"{seed} gains {number}")
        gain = 1 + draw.choice((-CHANGE, CHANGE))
        name = f"gain-{place.layer:02}-{place.block}"
        trial = replace(_with_gain(name, model_name, place, gain), series="gains", seed=draw.randrange(2**31))
        yield _behind_vllm(trial) if vllm else trial


def ladder_runs(model_name: str, seed: int) -> Iterator[Trial]:
    """The unchanged engine, then every rung at a few places. All have the same probes, so only the gain differs."""
    model = MODELS[model_name]
    yield Trial(
        name="ladder-unchanged", model_name=model_name, model=model, settings=_SETTINGS, series="ladder", seed=seed
    )
    places = _shuffled_places(model_name, f"{seed} ladder")
    for block in BLOCK_WORDS:
        of_block = [place for place in places if place.block == block]
        for place in of_block[:_LADDERS_FOR_EACH_BLOCK]:
            for change in RUNGS:
                name = f"ladder-{place.layer:02}-{block}-{change * 100:03.0f}"
                trial = _with_gain(name, model_name, place, 1 - change)
                yield replace(trial, series="ladder", change=change, seed=seed)


def _shuffled_places(model_name: str, seed: str) -> list[Place]:
    layers = range(shape_of(MODELS[model_name]).layers)
    places = [Place(layer, block) for layer in layers for block in BLOCK_WORDS]
    random.Random(seed).shuffle(places)
    return places


def _with_gain(name: str, model_name: str, place: Place, gain: float) -> Trial:
    return Trial(
        name=name,
        defect=f"The output is {gain:g} of what it should be",
        model_name=model_name,
        model=MODELS[model_name],
        settings=_SETTINGS,
        alteration="enginegate.tools.drill.faults.layers:block_gain",
        arguments=(place.layer, place.block, gain),
        place=place,
    )


def _behind_vllm(trial: Trial) -> Trial:
    """The same defect, in weights that only the server is given."""
    served = replace(trial, alteration=None, edit="block_gain", edited="served")
    return replace(served, name=f"{trial.name}-vllm", vllm=True, arithmetic="vLLM")
