"""Runs a TensorRT engine on torch tensors."""

import math
from collections.abc import Mapping

import torch

from enginegate.backends.tensorrt.layout import SerializedEngine, Sizes, choose_profile
from enginegate.backends.tensorrt.library import Tensorrt
from enginegate.errors import EngineDied, InputError, unknown

Tensors = Mapping[str, torch.Tensor]

_DTYPES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "FP8": torch.float8_e4m3fn,
    "INT8": torch.int8,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "UINT8": torch.uint8,
    "BOOL": torch.bool,
}


class TensorrtRuntime:
    """A loaded engine, which is called with its input tensors by name."""

    def __init__(self, trt: Tensorrt, plan: SerializedEngine, device: torch.device) -> None:
        trt.forget_errors()
        self._trt = trt
        self._profiles = plan.profiles
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._runtime = trt.api.Runtime(trt.logger)
        engine = trt.require(self._runtime.deserialize_cuda_engine(plan.data), "load the engine")
        self._engine = engine
        # TensorRT's own scratch memory would be sized for the largest shapes of any profile, which can be tens of GB.
        strategy = trt.api.ExecutionContextAllocationStrategy.USER_MANAGED
        self._context = trt.require(engine.create_execution_context(strategy), "create an execution context")
        self._profile: int | None = None
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self._inputs = [name for name in names if engine.get_tensor_mode(name) == trt.api.TensorIOMode.INPUT]
        self._outputs = [name for name in names if name not in self._inputs]

    def __call__(self, inputs: Tensors, output_shapes: Mapping[str, Sizes] | None = None) -> dict[str, torch.Tensor]:
        """Run the engine, and return when the outputs are ready. They are new tensors each time."""
        trt = self._trt
        context = self._context
        shapes = output_shapes or {}
        trt.forget_errors()
        self._check(inputs, shapes)
        profile = self._select_profile(inputs)
        # TensorRT holds only addresses, so these must live until the stream has finished.
        held = [self._bind_input(name, inputs[name]) for name in self._inputs]
        try:
            unspecified = context.infer_shapes()
        except RuntimeError:
            unspecified = True
        trt.require(not unspecified, "work out the shapes from these inputs")
        outputs = {name: self._bind_output(name, shapes.get(name), held) for name in self._outputs}
        held.append(self._bind_scratch_memory(profile))
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        started = context.execute_async_v3(self._stream.cuda_stream)
        try:
            self._stream.synchronize()
        except RuntimeError as error:  # torch is only the first to hear of a fault in one of the engine's kernels
            raise EngineDied(f"a kernel of the TensorRT engine failed: {error}") from None
        trt.require(started, "run the engine")
        return outputs

    def close(self) -> None:
        # Each must go before the one that made it.
        del self._context, self._engine, self._runtime

    def _check(self, inputs: Tensors, shapes: Mapping[str, Sizes]) -> None:
        for kind, given, known in (("input", inputs, self._inputs), ("output", shapes, self._outputs)):
            for name in given:
                if name not in known:
                    raise InputError(unknown(kind, name, known))
        for name in self._inputs:
            if name not in inputs:
                raise InputError(f"the engine needs the input {name}.")
            if inputs[name].dtype != self._dtype(name):
                raise InputError(f"the engine takes {name} as {self._dtype(name)}, not {inputs[name].dtype}.")

    def _select_profile(self, inputs: Tensors) -> int:
        sizes = {
            name: tensor.flatten().tolist() if self._engine.is_shape_inference_io(name) else tensor.shape
            for name, tensor in inputs.items()
        }
        profile = choose_profile(self._profiles, sizes)
        if profile != self._profile:
            switched = self._context.set_optimization_profile_async(profile, self._stream.cuda_stream)
            self._trt.require(switched, f"switch to profile {profile}")
            self._profile = profile
        return profile

    def _bind_input(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the tensor whose address TensorRT was given, which may be a copy."""
        self._trt.require(self._context.set_input_shape(name, tuple(tensor.shape)), f"take the shape of {name}")
        tensor = tensor.to(self._place(name)).contiguous()
        if not tensor.numel():
            tensor = _buffer(0, tensor.device)
        elif tensor.storage_offset():  # a view need not start at the 256-byte boundary that TensorRT requires
            tensor = tensor.clone()
        self._trt.require(self._context.set_tensor_address(name, tensor.data_ptr()), f"bind {name}")
        return tensor

    def _bind_output(self, name: str, wanted: Sizes | None, held: list[torch.Tensor]) -> torch.Tensor:
        """Returns the tensor that the engine will write, and adds its buffer to `held`."""
        inferred = tuple(self._context.get_tensor_shape(name))
        dtype = self._dtype(name)
        known = -1 not in inferred
        if wanted is None and not known:
            raise InputError(f"the shape of {name} depends on the data: {inferred}. Give it in output_shapes.")
        shape = inferred if wanted is None else tuple(wanted)
        shape_bytes = math.prod(shape) * dtype.itemsize
        if known:
            written_bytes = math.prod(inferred) * dtype.itemsize
            fits = shape_bytes == written_bytes
        else:
            written_bytes = self._context.get_max_output_size(name)
            fits = shape_bytes <= written_bytes
        if min(shape, default=0) < 0 or not fits:
            raise InputError(f"output_shapes gives {name} the shape {shape}, but the engine writes {inferred}.")
        buffer = _buffer(written_bytes, self._place(name))
        held.append(buffer)
        self._trt.require(self._context.set_tensor_address(name, buffer.data_ptr()), f"bind {name}")
        return buffer[:shape_bytes].view(dtype).view(shape)

    def _bind_scratch_memory(self, profile: int) -> torch.Tensor:
        size = self._context.update_device_memory_size_for_shapes()
        if not size:
            size = self._engine.get_device_memory_size_for_profile_v2(profile)
        scratch = _buffer(size, self._device)
        self._context.set_device_memory(scratch.data_ptr(), size)
        return scratch

    def _dtype(self, name: str) -> torch.dtype:
        kind = self._engine.get_tensor_dtype(name).name
        if kind not in _DTYPES:
            raise InputError(f"{name} is of type {kind}, which torch has no tensors of. Cast it inside the network.")
        return _DTYPES[kind]

    def _place(self, name: str) -> torch.device:
        """The device that a tensor must be on. Shape tensors are read and written on the host."""
        on_host = self._engine.get_tensor_location(name) == self._trt.api.TensorLocation.HOST
        return torch.device("cpu") if on_host else self._device


def _buffer(size: int, device: torch.device) -> torch.Tensor:
    """At least one byte: torch gives an empty tensor a null address, which TensorRT takes for one that was not set."""
    return torch.empty(max(size, 1), dtype=torch.uint8, device=device)
