"""What the readers of the safetensors formats have in common."""

import importlib
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import torch

from enginegate.artifacts.model_files import layer_of, read_json
from enginegate.errors import InputError, SetupError
from enginegate.launch.blame import OurLimit
from enginegate.modeling.export import Grid, KvScales, widened
from enginegate.modeling.weights.stored import Part, Stack, Weight, unquantized

Parts = dict[str, Part]

_KV_SCALE = re.compile(r".*\.(?:(?P<side>k|v|kv)_scale|(?P<projection>k|v)_proj\.output_scale)")
NOT_THE_DECODER = re.compile(r"vision|visual|audio|(^|\.)mtp\.")
_EXPONENT_BIAS = 127


def library(module: str, extra: str) -> ModuleType:
    """Import a format's own library, which only the checkpoints in that format need."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SetupError(
            f"reading this checkpoint needs {module}, which does not import ({error}). "
            f'Install the {extra} extra (pip install ".[{extra}]" in a checkout).'
        ) from None


def take(parts: Parts, prefix: str, **suffixes: str) -> Parts:
    """Remove the tensors that belong to one matrix, where they exist, and give them the keywords as names."""
    return {role: parts.pop(prefix + suffix) for role, suffix in suffixes.items() if prefix + suffix in parts}


def malformed(name: str, own: Mapping[str, Part], problem: str) -> InputError:
    """The error for a matrix whose tensors are not what the checkpoint's configuration promises."""
    folder = next(iter(own.values())).file.parent
    found = ", ".join(
        f"{role} {str(part.dtype).removeprefix('torch.')}{list(part.shape)}" for role, part in own.items()
    )
    return InputError(f"{folder}: {name} {problem}. It has {found}.")


def require(name: str, own: Mapping[str, Part], *roles: str) -> None:
    for role in roles:
        if role not in own:
            raise malformed(name, own, f"lacks its {role.replace('_', ' ')}")


def reshaped(part: Part, *shape: int) -> Part:
    return Part(part.file, part.offset, part.dtype, shape)


def count(part: Part) -> int:
    return math.prod(part.shape)


def block_scales(name: str, own: Mapping[str, Part], shape: tuple[int, int], grid: Grid) -> Part:
    """The part `scale` as a matrix with one value for each block. Blocks at the edges may be partial."""
    rows = math.ceil(shape[0] / (grid.rows or shape[0]))
    columns = math.ceil(shape[1] / (grid.columns or shape[1]))
    scale = own["scale"]
    # Writers differ in the dimensions of size 1 that they keep.
    if [side for side in scale.shape if side != 1] != [side for side in (rows, columns) if side != 1]:
        raise malformed(name, own, f"should have {rows} by {columns} scales")
    return reshaped(scale, rows, columns)


def one_or_each(name: str, own: Parts, describe: Callable[[Parts], Weight], stacked: bool) -> Weight | Stack:
    """Describe a matrix, or each expert of a stack. A part that has no row for each expert is shared by all."""
    if not stacked:
        return describe(own)
    experts = own["codes"].shape[0]
    for role, part in own.items():
        if count(part) > 1 and part.shape[0] != experts:
            raise malformed(name, own, f"should have its {role.replace('_', ' ')} for each of {experts} experts")
    return tuple(
        describe({role: part.row(index) if part.shape[:1] == (experts,) else part for role, part in own.items()})
        for index in range(experts)
    )


def scale_values(stored: torch.Tensor) -> torch.Tensor:
    """Scales in float32. The MX formats store only an exponent, often as a plain byte."""
    if stored.dtype == torch.uint8:
        return torch.exp2(stored.float() - _EXPONENT_BIAS)
    return stored.float()


def float_scales(own: Mapping[str, Part], *roles: str) -> tuple[str, ...]:
    """Those of these parts that must be above zero. In one byte, a scale may round to zero or be an exponent."""
    return tuple(role for role in roles if role in own and own[role].dtype.itemsize > 1)


def times_blocks(codes: torch.Tensor, scales: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """Narrow codes times the scale of each block of `rows` by `columns`, in float32. A side of 0 is the matrix's."""
    values = widened(codes)
    height, width = values.shape
    if 1 < rows < height:
        scales = scales.repeat_interleave(rows, dim=0)[:height]
    columns = columns or width
    whole_blocks = width // columns
    edge = whole_blocks * columns
    values[:, :edge].unflatten(1, (whole_blocks, columns)).mul_(scales[:, :whole_blocks, None])
    if edge < width:
        values[:, edge:].mul_(scales[:, whole_blocks:])
    return values


def unsigned_fields(words: torch.Tensor, bits: int) -> torch.Tensor:
    """The fields of 4 or 8 bits in each row of 32-bit words, lowest first, as bytes."""
    octets = words.contiguous().view(torch.uint8)
    if bits == 8:
        return octets
    return torch.stack((octets & 0b1111, octets >> 4), dim=-1).flatten(1)


def reorders_inputs(name: str, own: Mapping[str, Part], inputs: int, groups: int) -> bool:
    """Whether the part `groups`, which gives each input its group, says more than that they lie in equal runs."""
    if "groups" not in own:
        return False
    indices = own["groups"].read()
    if indices.shape != (inputs,):
        raise malformed(name, own, f"does not give each of its {inputs} inputs a group")
    if (indices == -1).all():  # a placeholder, in some releases of compressed-tensors
        return False
    if indices.min() < 0 or indices.max() >= groups:
        raise malformed(name, own, f"puts inputs outside its {groups} groups")
    return inputs % groups != 0 or not torch.equal(indices.long(), torch.arange(inputs) // (inputs // groups))


def transpose_conv1d(folder: Path, weights: dict[str, Weight | Stack], names: Iterable[str]) -> None:
    """Quantizers store GPT-2's Conv1D layers as linear ones. Give these the model's own order, (inputs, outputs)."""
    if read_json(folder / "config.json").get("model_type") != "gpt2":
        return
    for name in names:
        weight = weights[name]
        if isinstance(weight, Weight) and len(weight.shape) == 2 and layer_of(name) is not None:
            weights[name] = _transposed(weight)


def _transposed(weight: Weight) -> Weight:
    return replace(weight, shape=weight.shape[::-1], decode=lambda parts: weight.decode(parts).T)


def take_kv_scales(parts: Parts) -> KvScales:
    """Remove the scales of the KV cache. A layer that has only one uses it for both keys and values."""
    found: dict[int, dict[str, torch.Tensor]] = {}
    for name in list(parts):
        match = _KV_SCALE.fullmatch(name)
        layer = layer_of(name)
        if not match or layer is None:
            continue
        part = parts.pop(name)
        if NOT_THE_DECODER.search(name):
            continue
        if count(part) != 1:
            raise malformed(name, {"scale": part}, "should be one value")
        found.setdefault(layer, {})[match["side"] or match["projection"]] = part.read().float().reshape(())
    scales = {}
    for layer, sides in found.items():
        either = next(iter(sides.values()))
        scales[layer] = (sides.get("k", either), sides.get("v", either))
    return scales


def with_the_rest(folder: Path, matrices: Mapping[str, Weight | Stack], rest: Parts) -> dict[str, Weight | Stack]:
    """Add the tensors that a reader has left. One that belongs to a quantized layer might change what it computes."""
    layers = {name.removesuffix(".weight") for name in matrices}
    for name in rest:
        if not name.endswith(".bias") and any(parent in layers for parent in parents(name)):
            raise OurLimit.because(f"it cannot read the quantized tensor {name} of {folder}.")
    return unquantized(rest) | dict(matrices)


def parents(name: str) -> Iterable[str]:
    """The modules that hold a tensor or a module, from the nearest outwards."""
    while "." in name:
        name = name.rpartition(".")[0]
        yield name
