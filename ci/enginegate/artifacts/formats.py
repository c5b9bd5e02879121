"""Which format a quantized checkpoint is in, from its configuration alone. `modeling.weights` reads the tensors."""

from pathlib import Path

from enginegate.artifacts.model_files import EXPORT_CONFIG, read_json
from enginegate.errors import InputError
from enginegate.plan.settings import KvCache, Quant

_ALGORITHMS: dict[str | None, Quant | None] = {
    None: None,
    "FP8": "fp8",
    "W8A16": "int8_wo",
    "W8A8_SQ_PER_CHANNEL": "int8_sq",
    "W4A16_AWQ": "int4_awq",
    "W4A8_AWQ": "w4a8_awq",
    "NVFP4": "nvfp4",
}


def shipped_formats(folder: Path) -> tuple[Quant | None, KvCache | None]:
    """The classes of a checkpoint's weights and KV cache, where they are quantized."""
    if not (folder / EXPORT_CONFIG).is_file():
        return None, None
    formats = read_json(folder / EXPORT_CONFIG).get("quantization", {})
    weights = formats.get("quant_algo")
    cache = formats.get("kv_cache_quant_algo")
    if weights not in _ALGORITHMS or cache not in (None, "FP8"):
        raise InputError(
            f"{folder / EXPORT_CONFIG}: weights in {weights} with a {cache} cache are not supported by enginegate."
        )
    return _ALGORITHMS[weights], "fp8" if cache else None
