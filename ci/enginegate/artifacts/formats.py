"""Which format a quantized checkpoint is in, from its configuration alone. `modeling.weights` reads the tensors.

Whatever would give the tensors another meaning than the readers know is refused here, by name and before any work.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, PositiveInt, ValidationError

from enginegate.artifacts.model_files import EXPORT_CONFIG, read_json
from enginegate.errors import InputError
from enginegate.plan.settings import KvCache, Quant

_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
"""Where AutoGPTQ and AutoAWQ kept their options before config.json had a place for them."""
FORMAT_FILES = (EXPORT_CONFIG, *_SIDE_FILES)
"""The files beside config.json that may say how a checkpoint is quantized."""

_MODELOPT_CLASSES: dict[str, Quant] = {
    "FP8": "fp8",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8",
    "FP8_PB_WO": "fp8",  # weight-only by name, but TensorRT-LLM and vLLM both round its activations
    "FP8_BLOCK_SCALES": "fp8",
    "MXFP8": "fp8",
    "W8A16": "int8_wo",
    "W8A8_SQ_PER_CHANNEL": "int8_sq",
    "W4A16_AWQ": "int4_awq",
    "W4A8_AWQ": "w4a8_awq",
    "NVFP4": "nvfp4",
    "NVFP4_AWQ": "nvfp4",
    "W4A8_NVFP4_FP8": "nvfp4",
    "W4A16_NVFP4": "nvfp4_wo",
    "MXFP4": "mxfp4",
    "W4A16_MXFP4": "mxfp4",
    "W4A8_MXFP4_FP8": "mxfp4",
    "W4A8_MXFP4_MXFP8": "mxfp4",
}
_MODELOPT_CACHES: dict[str, KvCache] = {"FP8": "fp8", "NVFP4": "nvfp4"}
_COMPRESSED_CLASSES: dict[tuple[str, str | None], Quant] = {
    ("fp8", None): "fp8_wo",
    ("fp8", "fp8"): "fp8",
    ("mxfp8", None): "fp8_wo",
    ("mxfp8", "mxfp8"): "fp8",
    ("int8", None): "int8_wo",
    ("int8", "int8"): "int8_sq",
    ("int4", None): "int4_awq",
    ("int4", "int8"): "w4a8_awq",
    ("int4", "fp8"): "w4a8_awq",
    ("nvfp4", None): "nvfp4_wo",
    ("nvfp4", "nvfp4"): "nvfp4",
    ("mxfp4", None): "mxfp4",
    ("mxfp4", "mxfp4"): "mxfp4",
    ("mxfp4", "mxfp8"): "mxfp4",
    ("mxfp4", "fp8"): "mxfp4",
}
"""By the number formats of the weights and of the inputs."""
_COMPRESSED_LAYOUTS = (
    *("naive-quantized", "int-quantized", "float-quantized", "pack-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_INTEGER_CLASSES: dict[int, Quant] = {4: "int4_awq", 8: "int8_wo"}


@dataclass(frozen=True, kw_only=True)
class Format:
    """What a checkpoint's configuration says. Each subclass adds what its reader cannot tell from the tensors."""

    reader: Literal["modelopt", "fp8", "compressed", "mxfp4", "awq", "gptq", "gguf"]
    """The module of `modeling.weights` that reads it."""
    quant: Quant | None
    kv_cache: KvCache | None = None


@dataclass(frozen=True, kw_only=True)
class ModelOptFormat(Format):
    algorithms: dict[str, str]
    """By the name of a module, or by "" where all have the same one."""
    block: int
    """The side of a block of FP8."""


@dataclass(frozen=True, kw_only=True)
class Fp8Format(Format):
    block: tuple[int, int] | None
    power_of_two_scales: bool
    calibrated: bool
    """Each layer has a stored scale for its inputs."""


@dataclass(frozen=True, kw_only=True)
class GptqFormat(Format):
    group: int
    """How many inputs share a scale, with 0 for all."""
    zeros_less_one: bool
    """The first version of the format stores each zero point less one."""


def _valid_target(target: str) -> str:
    try:
        if target.startswith("re:"):
            re.compile(target.removeprefix("re:"))
    except re.error as error:
        raise ValueError(str(error)) from None
    return target


_Target = Annotated[str, AfterValidator(_valid_target)]
"""The name of a module or of a class, or a pattern after `re:`."""


class Rounding(BaseModel):
    """How compressed-tensors quantizes one kind of tensor. The defaults are that library's."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    dynamic: bool | Literal["local"] = False
    scale_dtype: str | None = None

    @property
    def number_format(self) -> str:
        if self.type != "float":
            return f"{self.type}{self.num_bits}"
        if self.num_bits == 4 and self.group_size in (16, 32):
            return "nvfp4" if self.group_size == 16 else "mxfp4"
        if self.num_bits == 8 and self.scale_dtype == "torch.uint8":
            return "mxfp8"
        return f"fp{self.num_bits}"

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns that share a scale, with 0 for all."""
        if self.block_structure:
            return self.block_structure
        if self.group_size and self.group_size > 0:
            return 1, self.group_size
        if self.strategy in ("channel", "token") or self.group_size == -1:
            return 1, 0
        return 0, 0


class Scheme(BaseModel):
    """One of compressed-tensors' config groups."""

    targets: list[_Target]
    weights: Rounding | None = None
    input_activations: Rounding | None = None
    output_activations: Rounding | None = None
    format: str | None = None


@dataclass(frozen=True, kw_only=True)
class CompressedFormat(Format):
    schemes: list[Scheme]
    ignored: list[str]


class _Unknown(Exception):
    """Names something that no reader knows."""


def shipped_formats(folder: Path) -> tuple[Quant | None, KvCache | None]:
    """The classes of a checkpoint's weights and KV cache, where they are quantized."""
    found = find_format(folder)
    return (found.quant, found.kv_cache) if found else (None, None)


def find_format(folder: Path) -> Format | None:
    """A checkpoint's format, or None if it is not quantized. Raises InputError for one that cannot be read."""
    for file, options in _declarations(folder):
        try:
            method = _method(options)
            if method not in _METHODS:
                raise _Unknown(f"the format {method}")
            found = _METHODS[method](options)
        except _Unknown as unknown:
            raise InputError(
                f"{file}: {unknown} is not supported by enginegate. docs/formats.md lists the formats that it reads."
            ) from None
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise InputError(f"{file}: the quantization option {place} is not valid: {first['msg']}.") from None
        if found.quant or found.kv_cache:
            return found
    return None


def _declarations(folder: Path) -> Iterable[tuple[Path, dict[str, Any]]]:
    """Each place that says how the checkpoint is quantized, with the most trusted first."""
    file = folder / EXPORT_CONFIG
    if file.is_file():
        whole = read_json(file)
        yield file, _section(file, whole, "quantization", whole) | {"quant_method": "modelopt"}
    file = folder / "config.json"
    if file.is_file():
        whole = read_json(file)
        for config in (whole, _section(file, whole, "text_config", {})):
            if options := _section(file, config, "quantization_config", {}):
                yield file, {"expert_dtype": config.get("expert_dtype")} | options  # DeepSeek-V4 keeps that outside
            if options := _section(file, config, "compression_config", {}):
                yield file, {"quant_method": "compressed-tensors"} | options
        if "bits" in _section(file, whole, "quantization", {}):
            yield file, {"quant_method": "mlx"}
    for name, method in _SIDE_FILES.items():
        if (folder / name).is_file():
            options = read_json(folder / name)
            if "bits" in options or "w_bit" in options:
                yield folder / name, {"quant_method": method} | options


def _section(file: Path, config: dict[str, Any], key: str, default: dict[str, Any]) -> dict[str, Any]:
    section = config.get(key)
    if section is None:
        return default
    if not isinstance(section, dict):
        raise InputError(f"{file}: {key} should be a JSON object.")
    return section


def _method(options: dict[str, Any]) -> str:
    if method := options.get("quant_method"):
        name = str(method).lower().replace("_tensors", "-tensors")
        return "modelopt" if name.startswith("modelopt") else name
    if "quant_algo" in options:
        return "modelopt"
    if "load_in_4bit" in options or "load_in_8bit" in options:
        return "bitsandbytes"
    if "bits" in options and options.keys() <= {"bits", "group_size", "mode", "expert_dtype"}:
        return "mlx"
    raise _Unknown("a quantization_config with no quant_method")


def _refuse_options(method: str, options: dict[str, Any], *names: str) -> None:
    for name in names:
        if options.get(name):
            raise _Unknown(f"{method} with the option {name}")


def _common_class(classes: Iterable[Quant]) -> Quant | None:
    distinct = set(classes)
    if len(distinct) > 1:
        return "mixed"
    return distinct.pop() if distinct else None


def _integer_class(method: str, bits: int) -> Quant:
    if bits not in _INTEGER_CLASSES:
        raise _Unknown(f"{method} in {bits} bits")
    return _INTEGER_CLASSES[bits]


class _ModelOptLayer(BaseModel):
    quant_algo: str | None = None
    group_size: int | None = None
    has_zero_point: bool | None = None


class _ModelOptOptions(_ModelOptLayer):
    quantized_layers: dict[str, _ModelOptLayer] | None = None
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: Rounding | str | None = None


def _modelopt(options: dict[str, Any]) -> Format:
    given = _ModelOptOptions.model_validate(options.get("quantization") or options)
    layers: dict[str, _ModelOptLayer] = {"": given}
    if given.quant_algo == "MIXED_PRECISION":
        if not given.quantized_layers:
            raise _Unknown("ModelOpt's MIXED_PRECISION with no quantized_layers")
        layers = given.quantized_layers
    algorithms = {}
    block = 128
    for name, layer in layers.items():
        if not layer.quant_algo:
            continue
        algorithm = algorithms[name] = layer.quant_algo.upper()
        if algorithm not in _MODELOPT_CLASSES:
            raise _Unknown(f"ModelOpt's {layer.quant_algo}")
        if layer.has_zero_point:
            raise _Unknown(f"ModelOpt's {layer.quant_algo} with zero points")
        if algorithm == "FP8_PB_WO" and layer.group_size:
            block = layer.group_size
    cache = given.kv_cache_quant_algo or given.kv_cache_scheme
    if isinstance(cache, Rounding):
        cache = cache.number_format
    if cache and cache.upper() not in _MODELOPT_CACHES:
        raise _Unknown(f"ModelOpt's KV cache in {cache}")
    return ModelOptFormat(
        reader="modelopt",
        quant=_common_class(_MODELOPT_CLASSES[algorithm] for algorithm in algorithms.values()),
        kv_cache=_MODELOPT_CACHES[cache.upper()] if cache else None,
        algorithms=algorithms,
        block=block,
    )


class _Fp8Options(BaseModel):
    fmt: str | None = None
    activation_scheme: str = "dynamic"
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    scale_fmt: str | None = None


def _fp8(options: dict[str, Any]) -> Format:
    given = _Fp8Options.model_validate(options)
    _refuse_options("FP8", options, "store_dtype")
    if options.get("expert_dtype") not in (None, "fp8"):
        raise _Unknown(f"FP8 with experts in {options['expert_dtype']}")
    if given.fmt not in (None, "e4m3", "float8_e4m3fn"):
        raise _Unknown(f"FP8 with fmt {given.fmt}")
    if given.activation_scheme not in ("dynamic", "static"):
        raise _Unknown(f"FP8 with activation_scheme {given.activation_scheme}")
    if given.scale_fmt not in (None, "float", "ue8m0"):
        raise _Unknown(f"FP8 with scale_fmt {given.scale_fmt}")
    return Fp8Format(
        reader="fp8",
        quant="fp8",
        kv_cache="fp8" if options.get("kv_cache_scheme") else None,
        block=given.weight_block_size,
        power_of_two_scales=given.scale_fmt == "ue8m0",
        calibrated=given.activation_scheme == "static",
    )


class _CompressedOptions(BaseModel):
    config_groups: dict[str, Scheme] | None = None
    format: str = "dense"
    ignore: list[_Target] | None = None
    kv_cache_scheme: Rounding | None = None
    sparsity_config: dict[str, Any] | None = None


def _compressed(options: dict[str, Any]) -> Format:
    given = _CompressedOptions.model_validate(options)
    if options.get("transform_config"):
        raise _Unknown("compressed-tensors with rotations (transform_config)")
    _refuse_options("compressed-tensors", options, "moe_sparsity_config")
    sparsity = (given.sparsity_config or {}).get("format", "dense")
    if sparsity != "dense":
        raise _Unknown(f"compressed-tensors in the layout {sparsity}")
    schemes = list((given.config_groups or {}).values())
    cache = given.kv_cache_scheme
    if cache and (cache.number_format != "fp8" or cache.strategy not in (None, "tensor") or cache.dynamic):
        raise _Unknown(f"a compressed-tensors KV cache in {_described(cache)}")
    return CompressedFormat(
        reader="compressed",
        quant=_common_class([_scheme_class(scheme, scheme.format or given.format) for scheme in schemes]),
        kv_cache="fp8" if cache else None,
        schemes=schemes,
        ignored=given.ignore or [],
    )


def _scheme_class(scheme: Scheme, layout: str) -> Quant:
    weights, inputs = scheme.weights, scheme.input_activations
    if weights is None or scheme.output_activations:
        raise _Unknown(f"compressed-tensors that quantizes the outputs or the attention of {', '.join(scheme.targets)}")
    if layout not in _COMPRESSED_LAYOUTS:
        raise _Unknown(f"compressed-tensors in the layout {layout}")
    formats = (weights.number_format, inputs.number_format if inputs else None)
    if formats not in _COMPRESSED_CLASSES:
        raise _Unknown(f"compressed-tensors with {formats[0]} weights and {formats[1] or 'unquantized'} activations")
    if inputs and not inputs.dynamic and (inputs.block != (0, 0) or not inputs.symmetric):
        raise _Unknown(f"compressed-tensors with activations in {_described(inputs)}")
    return _COMPRESSED_CLASSES[formats]


def _described(rounding: Rounding) -> str:
    timing = "dynamic" if rounding.dynamic else "static"
    symmetry = "symmetric" if rounding.symmetric else "asymmetric"
    return f"{timing}, {symmetry} {rounding.number_format} by {rounding.strategy or 'tensor'}"


class _AwqOptions(BaseModel):
    bits: int = 4
    w_bit: int | None = None
    zero_point: bool = True


def _awq(options: dict[str, Any]) -> Format:
    given = _AwqOptions.model_validate(options)
    _refuse_options("AWQ", options, "rotation", "adapter")
    for key in ("version", "format", "checkpoint_format"):
        if str(options.get(key) or "gemm").lower() != "gemm":
            raise _Unknown(f"AWQ in the layout {options[key]}")
    if options.get("backend") == "llm-awq":
        raise _Unknown("AWQ in the layout llm-awq")
    if (given.w_bit or given.bits) != 4:
        raise _Unknown(f"AWQ in {given.w_bit or given.bits} bits")
    if not given.zero_point:
        raise _Unknown("AWQ without zero points")
    return Format(reader="awq", quant="int4_awq")


class _GptqLayers(BaseModel):
    bits: int | None = None
    adapter: Any = None


class _GptqOptions(BaseModel):
    bits: int
    group_size: int = 128
    checkpoint_format: str | None = None
    format: str | None = None
    pack_dtype: str = "int32"
    dynamic: dict[str, _GptqLayers] | None = None
    """Other options for the layers that a pattern matches."""
    meta: dict[str, Any] | None = None


def _gptq(options: dict[str, Any]) -> Format:
    given = _GptqOptions.model_validate(options)
    _refuse_options("GPTQ", options, "rotation", "adapter", "is_marlin_format")
    _refuse_options("GPTQ", given.meta or {}, "rotation")
    layout = (given.checkpoint_format or given.format or "gptq").lower()
    if layout not in ("gptq", "gptq_v2"):
        raise _Unknown(f"GPTQ in the layout {layout}")
    if given.pack_dtype.removeprefix("torch.") != "int32":
        raise _Unknown(f"GPTQ packed in {given.pack_dtype}")
    overrides = (given.dynamic or {}).values()
    if any(layers.adapter for layers in overrides):
        raise _Unknown("GPTQ with the option adapter")
    widths = [given.bits, *(layers.bits for layers in overrides if layers.bits)]
    quant = _common_class([_integer_class("GPTQ", bits) for bits in widths])
    return GptqFormat(reader="gptq", quant=quant, group=max(given.group_size, 0), zeros_less_one=layout == "gptq")


_METHODS: dict[str, Callable[[dict[str, Any]], Format]] = {
    "modelopt": _modelopt,
    "fp8": _fp8,
    "compressed-tensors": _compressed,
    "mxfp4": lambda _: Format(reader="mxfp4", quant="mxfp4"),
    "awq": _awq,
    "gptq": _gptq,
    "gguf": lambda _: Format(reader="gguf", quant="gguf"),
}
