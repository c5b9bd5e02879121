"""Models whose weights stay in their checkpoint until they are needed.

transformers loads such a model as it loads any other, so its own code renames, stacks and splits the tensors. Each
`Deferred` tensor merely notes those steps. Its `value` repeats them later, on what has been read by then.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from enginegate.launch.blame import OurLimit
from enginegate.modeling.loading import load_model
from enginegate.modeling.weights.stored import Checkpoint, Part, Weight
from enginegate.plan.settings import Attention, Dtype

Held = Mapping[Part, torch.Tensor]
"""Parts that have been read, on the device."""
_at_hand: dict[Part, torch.Tensor] = {}
"""See `at_hand`. It is not a context variable, because a GPU's backward pass runs in a thread of its own."""

_aten: Any = torch.ops.aten
_COPIES = (_aten.alias.default, _aten.detach.default)
_REARRANGING = (_aten.stack.default, _aten.cat.default, _aten.clone.default, _aten._unsafe_view.default)
"""Beside views, these are noted for later. Any other operation needs the values, and gets them at once."""
_KEEPING_VALUES = (torch.Tensor.to, _aten.clone.default, _aten.t.default, _aten.transpose.int)


@dataclass(frozen=True)
class Stored:
    """One of a checkpoint's tensors, with its name there."""

    name: str
    weight: Weight


@dataclass(frozen=True)
class Step:
    """A call that makes a tensor of others, some of which are deferred."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    options: Mapping[str, Any]
    output: int | None = None
    """Which of the results, if the function has several."""


class Deferred(torch.Tensor):
    """A tensor that has a shape, a dtype and a device, but whose values are worked out only when they are asked for."""

    origin: Stored | Step

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, origin: Stored | Step, like: torch.Tensor, device: Any = None, dtype: Any = None) -> "Deferred":
        tensor: Deferred = torch.Tensor._make_wrapper_subclass(
            cls, like.shape, strides=like.stride(), dtype=dtype or like.dtype, device=device or like.device
        )
        tensor.origin = origin
        return tensor

    def __init__(self, *_: Any, **__: Any) -> None:
        """`__new__` does it all."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        options = kwargs or {}
        first = next(_deferred_in((args, options)))
        if func in _COPIES:
            return Deferred(first.origin, first)
        if func is _aten._to_copy.default:
            dtype = options.get("dtype") or first.dtype
            return Deferred(Step(torch.Tensor.to, (first, dtype), {}), first, options.get("device"), dtype)
        if func.is_view or func in _REARRANGING:
            shapes, shape_options = tree_map_only(torch.Tensor, _without_values, (args, options))
            results = func(*shapes, **shape_options)
            if isinstance(results, torch.Tensor):
                return Deferred(Step(func, args, options), results, first.device)
            return [Deferred(Step(func, args, options, n), like, first.device) for n, like in enumerate(results)]
        if func._schema.is_mutable and args[0] is first:
            raise OurLimit.because("this model changes its own weights, so they cannot be read as they are needed.")
        values, value_options = tree_map_only(Deferred, Deferred.value, (args, options))
        return func(*values, **value_options)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({tuple(self.shape)}, {self.dtype})"

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        """peft copies a module whose weights an adapter replaces."""
        return nn.Parameter(self.value(), requires_grad=False)

    def value(self, held: Held | None = None) -> torch.Tensor:
        """The values, on this tensor's device. Parts that are not `held` are read now."""
        return self._value(held or _at_hand, self.device)

    def sources(self) -> list[Stored]:
        """The checkpoint's tensors that this one is made of."""
        if isinstance(self.origin, Stored):
            return [self.origin]
        return [source for tensor in _deferred_in(self.origin.arguments) for source in tensor.sources()]

    def parts(self) -> list[Part]:
        return [part for source in self.sources() for part in source.weight.parts.values()]

    def sole_source(self) -> Stored | None:
        """The checkpoint's tensor, if this one is no more than that, converted or transposed."""
        if isinstance(self.origin, Stored):
            return self.origin
        if self.origin.function not in _KEEPING_VALUES:
            return None
        source: Stored | None = self.origin.arguments[0].sole_source()
        return source

    def unconverted(self) -> "Deferred":
        """This tensor before its conversion to the model's dtype, which may take half the memory."""
        if isinstance(self.origin, Step) and self.origin.function is torch.Tensor.to:
            before: Deferred = self.origin.arguments[0]
            return Deferred(before.origin, before, self.device).unconverted()
        return self

    def then(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "Deferred":
        """This tensor after a function that keeps its shape and dtype."""
        return Deferred(Step(function, (self,), {}), self)

    def _value(self, held: Held, device: torch.device) -> torch.Tensor:
        origin = self.origin
        if isinstance(origin, Stored):
            stored = origin.weight.parts.items()
            parts = {name: held[part] if part in held else part.read().to(device) for name, part in stored}
            return origin.weight.decode(parts).to(device).contiguous()

        def real(tensor: torch.Tensor) -> torch.Tensor:
            return tensor._value(held, device) if isinstance(tensor, Deferred) else tensor.to(device)

        result = origin.function(*tree_map_only(torch.Tensor, real, origin.arguments), **origin.options)
        tensor: torch.Tensor = result if origin.output is None else result[origin.output]
        return tensor


@contextlib.contextmanager
def at_hand(held: Held) -> Iterator[None]:
    """While this lasts, any deferred tensor that is used takes these parts, and does not read them again."""
    _at_hand.update(held)
    try:
        yield
    finally:
        _at_hand.clear()


def _deferred_in(things: Any) -> Iterator[Deferred]:
    return (thing for thing in tree_leaves(things) if isinstance(thing, Deferred))


def _without_values(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def one_of_stack(tensor: torch.Tensor, index: int) -> torch.Tensor:
    """`tensor[index]`, made of that expert's stored tensors alone wherever the steps allow."""
    step = tensor.origin if isinstance(tensor, Deferred) else None
    if not isinstance(step, Step):
        return tensor[index]
    source, *rest = step.arguments
    dimensions = [number % tensor.ndim for number in rest if isinstance(number, int)]
    if step.function is _aten.stack.default and not any(dimensions):
        piece: torch.Tensor = source[index]
        return piece
    if step.function is _aten.cat.default and any(dimensions):
        return torch.cat([one_of_stack(each, index) for each in source], dimensions[0] - 1)
    if step.function is _aten.transpose.int and all(dimensions):
        return one_of_stack(source, index).transpose(dimensions[0] - 1, dimensions[1] - 1)
    if step.function is torch.Tensor.to:
        return one_of_stack(source, index).to(tensor.dtype)
    if step.function is _aten.clone.default:
        return one_of_stack(source, index)
    return tensor[index]


def halves(tensor: torch.Tensor, dimension: int) -> list[torch.Tensor]:
    """`tensor.chunk(2, dimension)`, which are the two stored tensors themselves if it was joined from such."""
    step = tensor.origin if isinstance(tensor, Deferred) else None
    if isinstance(step, Step) and step.function is _aten.cat.default:
        pieces = list(step.arguments[0])
        if [2 * piece.shape[dimension] for piece in pieces] == [tensor.shape[dimension]] * 2:
            return pieces
    return list(tensor.chunk(2, dimension))


def deferred_model(
    config_folder: Path,
    checkpoint: Checkpoint,
    dtype: Dtype,
    attention: Attention,
    only_quantized: bool = False,
    **options: Any,
) -> Any:
    """The model that a folder configures, with deferred weights. `only_quantized` reads the other ones now."""

    def tensor_of(name: str, weight: Weight) -> torch.Tensor:
        if only_quantized and weight.grid is None:
            return weight.values().contiguous()
        return Deferred(Stored(name, weight), torch.empty(weight.shape, dtype=weight.dtype, device="meta"), "cpu")

    tensors = {}
    for name, entry in checkpoint.weights.items():
        if isinstance(entry, tuple):
            tensors[name] = torch.stack([tensor_of(f"{name}[{index}]", one) for index, one in enumerate(entry)])
        else:
            tensors[name] = tensor_of(name, entry)
    return load_model(config_folder, dtype, attention, weights=tensors, **options)


def place(model: nn.Module, device: torch.device) -> None:
    """Put a deferred model on a device. Its vectors and buffers are read now, and its matrices stay deferred."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            module._buffers[name] = _real(buffer).to(device)

    def placed(parameter: torch.Tensor) -> torch.Tensor:
        if isinstance(parameter, Deferred) and parameter.ndim > 1:
            return Deferred(parameter.origin, parameter, device)
        return _real(parameter).to(device)

    change_parameters(model, placed)


def widen(model: nn.Module, held: Held | None = None) -> None:
    """Give every deferred parameter its values, for good."""
    change_parameters(model, functools.partial(_real, held=held))


def change_parameters(model: nn.Module, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Replace each parameter with what `change` makes of it. Tied ones stay tied."""
    made: dict[torch.Tensor, nn.Parameter] = {}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if parameter not in made:
                changed = change(parameter)
                made[parameter] = parameter if changed is parameter else nn.Parameter(changed, requires_grad=False)
            module._parameters[name] = made[parameter]


def _real(tensor: torch.Tensor, held: Held | None = None) -> torch.Tensor:
    return tensor.value(held) if isinstance(tensor, Deferred) else tensor
