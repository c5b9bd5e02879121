"""Learns a model's shape and size from its files, without importing torch."""

from pathlib import Path

from enginegate.artifacts.formats import shipped_formats
from enginegate.artifacts.model_files import read_json
from enginegate.plan.shape import Shape


def read_shape(folder: Path) -> Shape:
    """The shape of the model in a folder, which may lack its weights."""
    quant, kv_cache = shipped_formats(folder)
    shape = Shape.from_config(read_json(folder / "config.json"))
    return shape.model_copy(update={"quant": quant, "kv_cache": kv_cache})
