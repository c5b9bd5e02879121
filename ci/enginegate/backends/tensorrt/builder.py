"""Builds a network into a serialized engine, with TensorRT 10, TensorRT 11 or TensorRT-RTX."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from enginegate.artifacts.digests import key_of
from enginegate.artifacts.store import Store
from enginegate.backends.tensorrt.layout import SerializedEngine, SizeProfile, within
from enginegate.backends.tensorrt.library import Tensorrt
from enginegate.errors import InputError, unknown

Network = Path | str | Callable[[Any, Any], object]
"""An ONNX file, or a function that is given the TensorRT module and an empty network to fill."""

_PRECISIONS = {"float32": (), "float16": ("FP16",), "bfloat16": ("BF16",)}
"""The builder flags that ask for each precision."""
_TYPE_OF_FLAG = {"FP16": "HALF", "BF16": "BF16", "INT8": "INT8", "FP8": "FP8"}


def build(
    trt: Tensorrt,
    source: Network,
    *,
    precision: str = "float32",
    int8: bool = False,
    fp8: bool = False,
    tf32: bool = False,
    workspace_bytes: int | None = None,
    profiles: Sequence[SizeProfile] = (),
) -> SerializedEngine:
    """Build an engine. With no precision named, every tensor has the type that the network gives it."""
    if precision not in _PRECISIONS:
        raise InputError(unknown("precision", precision, _PRECISIONS))
    if workspace_bytes is not None and workspace_bytes < 0:
        raise InputError(f"workspace_bytes is {workspace_bytes}. Give 0 or more, or None for no limit.")
    trt.forget_errors()
    api = trt.api
    flags = list(_PRECISIONS[precision])
    if int8:
        flags.append("INT8")
    if fp8:
        flags.append("FP8")
    # Only TensorRT 10 can be told to lower a network's precision. The others have no such flags.
    weakly_typed = bool(flags) and not trt.builds_ahead and hasattr(api.BuilderFlag, "FP16")
    builder = api.Builder(trt.logger)
    creation_flags = 0 if weakly_typed else 1 << int(api.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = builder.create_network(creation_flags)
    # The network only points at its weights. They belong to the parser, or to what the function returns.
    weights = source(api, network) if callable(source) else _parse(trt, network, Path(source))

    config = builder.create_builder_config()
    for flag in flags:
        if weakly_typed:
            config.set_flag(getattr(api.BuilderFlag, flag))
        else:
            _require_type(trt, network, _TYPE_OF_FLAG[flag])
    if tf32:
        config.set_flag(api.BuilderFlag.TF32)
    else:
        config.clear_flag(api.BuilderFlag.TF32)
    if workspace_bytes is not None:
        config.set_memory_pool_limit(api.MemoryPoolType.WORKSPACE, workspace_bytes)
    if trt.builds_ahead and trt.runs_here:
        # The default list of GPUs leaves out Turing.
        config.num_compute_capabilities = 1
        trt.require(config.set_compute_capability(api.ComputeCapability.CURRENT, 0), "build for this GPU")
    _add_profiles(builder, config, network, profiles)

    timings = _TimingCache(trt, config)
    plan = trt.require(builder.build_serialized_network(network, config), "build the engine")
    timings.save()
    del weights
    return SerializedEngine(memoryview(plan), tuple(profiles))


def _parse(trt: Tensorrt, network: Any, file: Path) -> Any:
    if not file.is_file():
        raise InputError(f"there is no ONNX file at {file}.")
    parser = trt.api.OnnxParser(network, trt.logger)
    trt.require(parser.parse_from_file(str(file)), f"parse {file}")
    return parser


def _require_type(trt: Tensorrt, network: Any, name: str) -> None:
    """Raise unless some layer gives this type. Otherwise a test of FP8 would pass on an engine that has none."""
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    tensors = [layer.get_output(index) for layer in layers for index in range(layer.num_outputs)]
    if all(tensor.dtype != getattr(trt.api.DataType, name) for tensor in tensors):
        raise InputError(
            f"{trt.name} takes every precision from the network, and no layer of this one gives DataType.{name}. "
            "Give its inputs that type, or add cast or quantize layers."
        )


def _add_profiles(builder: Any, config: Any, network: Any, profiles: Sequence[SizeProfile]) -> None:
    inputs = {tensor.name: tensor for tensor in map(network.get_input, range(network.num_inputs))}
    varying = [name for name, tensor in inputs.items() if tensor.is_shape_tensor or -1 in tuple(tensor.shape)]
    for index, profile in enumerate(profiles or [{}]):
        if missing := [name for name in varying if name not in profile]:
            raise InputError(f"profiles[{index}] needs the minimum, optimal and maximum of {', '.join(missing)}.")
        optimization_profile = builder.create_optimization_profile()
        for name, bounds in profile.items():
            if name not in inputs:
                raise InputError(f"profiles[{index}]: {unknown('input', name, inputs)}")
            if len(bounds) != 3 or not within(bounds[1], low=bounds[0], high=bounds[2]):
                raise InputError(f"profiles[{index}]: {name} needs a minimum, optimal and maximum, in rising order.")
            low, best, high = map(list, bounds)
            if inputs[name].is_shape_tensor:
                optimization_profile.set_shape_input(name, low, best, high)
            else:
                optimization_profile.set_shape(name, low, best, high)
        if profiles and config.add_optimization_profile(optimization_profile) < 0:
            raise InputError(f"TensorRT refused profiles[{index}].")


class _TimingCache:
    """The kernel timings of earlier builds with this library and GPU, kept in the store."""

    def __init__(self, trt: Tensorrt, config: Any) -> None:
        gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
        self._file = Store().folder("timing-caches") / key_of((trt.name, gpu))
        self._cache = None
        if trt.builds_ahead:  # it times no kernels, and its timing cache does nothing
            return
        stored = self._file.read_bytes() if self._file.is_file() else b""
        # One that is damaged, or from another device of the same name, gives way to an empty one.
        for data in (stored, b""):
            cache = config.create_timing_cache(data)
            if cache is not None and config.set_timing_cache(cache, False):
                self._cache = cache
                break
        trt.forget_errors()

    def save(self) -> None:
        if self._cache is None:
            return
        data = self._cache.serialize()
        if data is None:
            return
        with FileLock(self._file.with_suffix(".lock")):
            staging = self._file.with_suffix(".new")
            staging.write_bytes(memoryview(data))
            staging.replace(self._file)
