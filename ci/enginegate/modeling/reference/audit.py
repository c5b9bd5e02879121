"""Measures an export's scales directly, because the noise of quantized activations can hide a wrong one."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from enginegate.contract import LayerAudit, RangeAudit, Scorer, Tokens
from enginegate.modeling.deferred import Deferred, Held, Stored
from enginegate.modeling.export import LARGEST, Grid
from enginegate.modeling.linears import Preparation, is_linear, quantized_source
from enginegate.modeling.loading import text_layers
from enginegate.modeling.reference.cancelling import uncancelled
from enginegate.modeling.reference.model import ReferenceModel
from enginegate.modeling.reference.noise import Draws
from enginegate.modeling.reference.reading import in_turn
from enginegate.modeling.reference.simulation import as_stored
from enginegate.modeling.reference.streaming import Task, run_together
from enginegate.modeling.weights import open_checkpoint
from enginegate.modeling.weights.stored import Part

_BFLOAT16_STEP = 2.0**-8
"""The largest share by which rounding to bfloat16 moves a value. It stands for an unquantized tensor's plain error."""
_NEAR_ZERO = 1e-4
"""Added to a value's size where an error is taken as a share of it, so that values near 0 do not dominate."""
_LEAST_RESCALING = 0.01
"""A quantizer has moved factors into a layer's norm if one of its values has changed by this share."""
_FITTING_ROUNDS = 4
"""How often the factors of rows and of columns are fitted in turn."""
_VALUES_AT_ONCE = 2**24
"""An embedding is compared in blocks of this size, since a few copies of it in float32 may not fit."""


@dataclass(frozen=True)
class _Observation:
    """The values that one scale met in one pass."""

    largest: float
    clipped: int
    count: int


@dataclass(frozen=True)
class _Pair:
    """One parameter of the export's model, and the one of the same name and shape in its source's."""

    name: str
    module: nn.Module
    exported: torch.Tensor
    original: torch.Tensor

    def parts(self) -> list[Part]:
        deferred = [tensor for tensor in (self.exported, self.original) if isinstance(tensor, Deferred)]
        return [part for tensor in deferred for part in tensor.parts()]

    @property
    def is_norm(self) -> bool:
        return "Norm" in type(self.module).__name__


def audit_weights(scorer: Scorer, source: Path, device: torch.device) -> list[LayerAudit]:
    """Set each of the export's tensors against the model in `source`. Both are read one tensor at a time.

    That includes those that the recipe should have left alone: the simulation takes embeddings, norms and biases from
    the export, so it would share a defect in them.
    """
    assert scorer.export is not None
    exact = replace(scorer, dtype="float32")
    export = as_stored(exact, scorer.export, device)
    pairs = list(_pairs(export, as_stored(replace(exact, folder=source), source, device)))
    rescales = open_checkpoint(scorer.export).rescales
    rescaled = () if rescales == "nothing" else _rescaled_layers(export, pairs)
    audits = []
    factors = {}
    for pair, held in zip(pairs, in_turn([pair.parts() for pair in pairs], device), strict=True):
        freedom = rescales if pair.name.startswith(rescaled) else "nothing"
        if stored := quantized_source(pair.exported):
            audit, factor = _audit_matrix(pair, stored, held, freedom)
            audits.append(audit)
            if factor is not None:
                factors[audit.name] = factor
        elif freedom == "nothing" or (freedom == "columns" and not pair.is_norm):
            audits.append(_audit_tensor(pair.name, _values(pair.original, held), _values(pair.exported, held)))
    return [*audits, *uncancelled(factors)]


def _pairs(export: Any, source: Any) -> Iterator[_Pair]:
    originals = dict(source.named_parameters(remove_duplicate=False))
    for name, exported in export.named_parameters():
        original = originals.get(name)
        if original is not None and original.shape == exported.shape:
            yield _Pair(name, export.get_submodule(name.rpartition(".")[0]), exported, original)


def _rescaled_layers(export: Any, pairs: Sequence[_Pair]) -> tuple[str, ...]:
    """The prefixes of the layers in which factors may have been moved, as their norms show.

    A quantizer that does so in several layers may also have done so elsewhere, between two matrices.
    """
    changed = [
        pair.name
        for pair in pairs
        if pair.is_norm and not torch.allclose(pair.exported, pair.original, rtol=_LEAST_RESCALING, atol=_NEAR_ZERO)
    ]
    prefixes = [f"{layer}." for layer in text_layers(export)]
    rescaled = [prefix for prefix in prefixes if any(name.startswith(prefix) for name in changed)]
    return tuple(prefixes if len(rescaled) > 1 else rescaled)


def _values(tensor: torch.Tensor, held: Held) -> torch.Tensor:
    """In the dtype in which they are stored."""
    return tensor.unconverted().value(held) if isinstance(tensor, Deferred) else tensor


def _blocks(source: torch.Tensor, exported: torch.Tensor, whole: bool = False) -> Iterator[tuple[Any, Any]]:
    """The two tensors in float32, a few rows at a time."""
    source, exported = torch.atleast_2d(source, exported)
    rows = len(source) if whole else max(1, _VALUES_AT_ONCE // source[0].numel())
    for ours, theirs in zip(source.split(rows), exported.split(rows), strict=True):
        yield ours.float(), theirs.float()


def audit_ranges(simulation: ReferenceModel, scorer: Scorer, sequences: Sequence[Tokens]) -> list[RangeAudit]:
    """Run the sequences with no rounding, and set each calibrated scale against the values that it meets."""
    assert scorer.export is not None
    weights = open_checkpoint(scorer.export).every_weight()
    if not simulation.kv_format and not any(weight.inputs and weight.inputs.scale for weight in weights):
        return []
    by_scale: dict[tuple[str, str, float], list[_Observation]] = {}

    def observe(name: str, values: torch.Tensor, scale: torch.Tensor | None, number_format: str) -> torch.Tensor:
        assert scale is not None
        sizes = values.abs()
        limits = scale * LARGEST[number_format]  # a cache may have a scale for each head
        observation = _Observation(largest=float(sizes.max()), clipped=int((sizes > limits).sum()), count=sizes.numel())
        by_scale.setdefault((name, number_format, float(limits.max())), []).append(observation)
        return values

    @contextlib.contextmanager
    def observing() -> Iterator[None]:
        with simulation.conditions(replace(scorer, weights_only=True), None, Draws(())):
            simulation.rounding.before = observe
            yield

    def run(tokens: Tokens) -> None:
        simulation.last_logits(tokens, 1, None)

    works = [functools.partial(run, tokens) for tokens in sequences]
    tasks = [Task(units=simulation.units, work=work, conditions=observing, kind=None) for work in works]
    run_together(tasks, simulation.device)
    audits = []
    for (name, number_format, covered), observations in by_scale.items():
        seen = max(one.largest for one in observations)
        clipped = sum(one.clipped for one in observations) / sum(one.count for one in observations)
        audits.append(RangeAudit(name=name, number_format=number_format, covered=covered, seen=seen, clipped=clipped))
    return audits


def _audit_tensor(name: str, source: torch.Tensor, exported: torch.Tensor) -> LayerAudit:
    errors = []
    product = 0.0
    square = 0.0
    for original, copy in _blocks(source, exported):
        errors.append(((copy - original).abs() / (original.abs() + _NEAR_ZERO)).max())
        product += float((copy * original).sum())
        square += float(original.square().sum())
    error = float(torch.stack(errors).max())
    gain = product / square if square else 1.0
    return LayerAudit(name=name, scales_valid=True, error=error, nearest_error=_BFLOAT16_STEP, gain=gain)


def _audit_matrix(pair: _Pair, stored: Stored, held: Held, freedom: str) -> tuple[LayerAudit, float | None]:
    """`freedom` says along which sides the quantizer may have multiplied this matrix by factors of its own.

    If it has any, the second result is the typical one.
    """
    assert isinstance(pair.exported, Deferred) and stored.weight.grid is not None
    exported = pair.exported.value(held)
    source = _values(pair.original, held)
    if is_linear(pair.module) and not isinstance(pair.module, nn.Linear):  # GPT-2's Conv1D
        exported = exported.T
        source = source.T
    preparation = Preparation.of(pair.exported, source.device)
    if preparation.smoothing is not None:
        source = source.float() / preparation.smoothing.float()
    factor = None
    if freedom == "rows and columns":
        source, factor = _fitted(source, exported, (0, 1) * _FITTING_ROUNDS)
    elif freedom == "columns" and preparation.smoothing is None:
        source, factor = _fitted(source, exported, (0,))
    error, nearest_error, gain = _against_plain_rounding(source, exported, stored.weight.grid)
    weights = [one.weight for one in pair.exported.sources()]
    scales = [held[weight.parts[name]] for weight in weights for name in weight.positive]
    scales += [scale for scale in (preparation.scale, preparation.smoothing) if scale is not None]
    audit = LayerAudit(
        name=stored.name.removesuffix(".weight"),
        scales_valid=bool(exported.sum().isfinite()) and all(_is_positive(scale.float()) for scale in scales),
        error=error,
        nearest_error=nearest_error,
        gain=gain,
    )
    return audit, factor


def _against_plain_rounding(source: torch.Tensor, exported: torch.Tensor, grid: Grid) -> tuple[float, float, float]:
    """The export's relative error, that of plain rounding, and how much larger the export comes back than that."""
    rows_share_scales = grid.rows != 1 or grid.number_format == "nvfp4"
    by_block = []
    for original, copy in _blocks(source, exported, whole=rows_share_scales):
        nearest = grid.nearest(original)
        squares = [values.square().sum() for values in (original, copy - original, nearest - original)]
        by_block.append(torch.stack([*squares, (copy * original).sum(), (nearest * original).sum()]))
    size, error, nearest_error, product, nearest_product = torch.stack(by_block).sum(dim=0)
    return float((error / size).sqrt()), float((nearest_error / size).sqrt()), float(product / nearest_product)


def _fitted(source: torch.Tensor, exported: torch.Tensor, turns: Sequence[int]) -> tuple[torch.Tensor, float]:
    """The source times the factors that the export shows, and the typical factor of one of its values.

    Each turn fits a factor to each column (summed along 0) or to each row (along 1).
    """
    source = source.float()
    totals: dict[int, torch.Tensor] = {}
    for along in turns:
        products = (exported * source).sum(dim=along, keepdim=True)
        factors = products / source.square().sum(dim=along, keepdim=True).clamp_min(1e-30)
        source = source * factors
        totals[along] = totals.get(along, 1) * factors
    return source, math.prod(float(total.median()) for total in totals.values())


def _is_positive(scale: torch.Tensor) -> bool:
    return bool((scale.isfinite() & (scale > 0)).all())
