"""Reads checkpoints as they are shipped. `stored` is the interface, and most other modules read one format."""

import zipfile
from pathlib import Path

import torch

from enginegate.artifacts import formats
from enginegate.modeling.weights import awq, compressed, fp8, gptq, modelopt, mxfp4
from enginegate.modeling.weights.stored import Checkpoint, Weight, stored_parts, unquantized


def open_checkpoint(folder: Path) -> Checkpoint:
    """Describe the weights in a model's folder, whatever their format."""
    if declared := formats.find_format(folder):
        return _read_quantized(folder, declared)
    if parts := stored_parts(folder):
        return Checkpoint(weights=unquantized(parts))
    return _read_pytorch_files(folder)


def _read_quantized(folder: Path, declared: formats.Format) -> Checkpoint:
    if isinstance(declared, formats.ModelOptFormat):
        return modelopt.read(folder, declared)
    if isinstance(declared, formats.Fp8Format):
        return fp8.read(folder, declared)
    if isinstance(declared, formats.CompressedFormat):
        return compressed.read(folder, declared)
    if isinstance(declared, formats.GptqFormat):
        return gptq.read(folder, declared)
    if declared.reader == "awq":
        return awq.read(folder)
    if declared.reader == "mxfp4":
        return mxfp4.read(folder)
    from enginegate.modeling.weights import gguf  # its library is an optional extra

    return gguf.read(folder)


def _read_pytorch_files(folder: Path) -> Checkpoint:
    """These are mapped, since only torch knows where a tensor lies in them. The oldest kind is read whole."""
    weights: dict[str, Weight] = {}
    for file in sorted(folder.glob("pytorch_model*.bin")):
        tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        weights |= {name: _in_memory(tensor) for name, tensor in tensors.items()}
    return Checkpoint(weights=weights)


def _in_memory(tensor: torch.Tensor) -> Weight:
    return Weight(shape=tuple(tensor.shape), parts={}, decode=lambda _: tensor, dtype=tensor.dtype)
