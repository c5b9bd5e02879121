"""Reads checkpoints as they are shipped. `stored` is the interface, and each other module reads one format."""

import zipfile
from pathlib import Path

import torch

from enginegate.artifacts.formats import shipped_formats
from enginegate.modeling.weights import modelopt
from enginegate.modeling.weights.stored import Checkpoint, Weight, stored_parts, unquantized


def open_checkpoint(folder: Path) -> Checkpoint:
    """Describe the weights in a model's folder, whatever their format."""
    if any(shipped_formats(folder)):
        return modelopt.read(folder)
    if parts := stored_parts(folder):
        return Checkpoint(weights=unquantized(parts))
    return _read_pytorch_files(folder)


def _read_pytorch_files(folder: Path) -> Checkpoint:
    """These are mapped, since only torch knows where a tensor lies in them. The oldest kind is read whole."""
    weights = {}
    for file in sorted(folder.glob("pytorch_model*.bin")):
        tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        weights |= {name: _in_memory(tensor) for name, tensor in tensors.items()}
    return Checkpoint(weights=weights)


def _in_memory(tensor: torch.Tensor) -> Weight:
    return Weight(shape=tuple(tensor.shape), parts={}, decode=lambda _: tensor, dtype=tensor.dtype)
