"""A strict fake of TensorRT's runtime and of CUDA streams. It reads and writes real memory at the bound addresses."""

import ctypes
import math
import types

import pytest

TYPES = {"float32": "FLOAT", "float16": "HALF", "bfloat16": "BF16", "int32": "INT32", "int64": "INT64"}


class Stream:
    """Work is done only when the stream is waited for, as it may be on a GPU."""

    def __init__(self):
        self.cuda_stream, self.queued, self.inputs_ready = 7, [], False

    def wait_stream(self, other):
        self.inputs_ready = True

    def synchronize(self):
        while self.queued:
            self.queued.pop(0)()
        self.inputs_ready = False


class ICudaEngine:
    def __init__(self, api, stream, compute, inputs, outputs, profiles, shape_tensors=(), data_dependent=()):
        self._api, self._stream, self._compute, self._profiles = api, stream, compute, profiles
        self._inputs, self._dtypes = inputs, outputs | inputs
        self._shape_tensors, self._data_dependent = shape_tensors, data_dependent
        self.num_io_tensors = len(self._dtypes)

    def get_tensor_name(self, index, /):
        return list(self._dtypes)[index]

    def get_tensor_mode(self, name, /):
        return self._api.TensorIOMode.INPUT if name in self._inputs else self._api.TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name, /):
        return getattr(self._api.DataType, TYPES[str(self._dtypes[name]).removeprefix("torch.")])

    def get_tensor_location(self, name, /):
        return self._api.TensorLocation.HOST if name in self._shape_tensors else self._api.TensorLocation.DEVICE

    def is_shape_inference_io(self, name, /):
        return name in self._shape_tensors

    def get_device_memory_size_for_profile_v2(self, profile, /):
        return 4096

    def create_execution_context(self, strategy, /):
        assert strategy == self._api.ExecutionContextAllocationStrategy.USER_MANAGED
        return IExecutionContext(self)


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._profile = engine, 0
        self._shapes, self._addresses, self._results, self._scratch = {}, {}, None, None

    def set_optimization_profile_async(self, profile, stream, /):
        assert stream == self._engine._stream.cuda_stream and profile < max(len(self._engine._profiles), 1)
        self._profile, self._shapes, self._addresses = profile, {}, {}
        return True

    def set_input_shape(self, name, shape, /):
        assert name in self._engine._inputs and type(shape) in (tuple, list)
        self._shapes[name], self._results, self._scratch = shape, None, None
        return name in self._engine._shape_tensors or self._fits(name, shape)

    def set_tensor_address(self, name, address, /):
        self._addresses[name] = address
        # 256 on a GPU. The CPU's allocator aligns to 64.
        return name in self._engine._dtypes and address % 64 == 0

    def infer_shapes(self):
        engine = self._engine
        if missing := [name for name in engine._inputs if name not in self._shapes or not self._addresses.get(name)]:
            return missing
        inputs = {name: self._read(name) for name in engine._inputs}
        if not all(self._fits(name, inputs[name].tolist()) for name in engine._shape_tensors):
            raise RuntimeError("infer_shapes error code: -1")
        self._results = engine._compute(inputs)
        return []

    def get_tensor_shape(self, name, /):
        shape = tuple(self._results[name].shape)
        return (-1, *shape[1:]) if name in self._engine._data_dependent else shape

    def get_max_output_size(self, name, /):
        return self._results[name].nbytes + 256

    def update_device_memory_size_for_shapes(self):
        return sum(result.nbytes for result in self._results.values())

    def set_device_memory(self, address, size, /):
        self._scratch = address, size

    def execute_async_v3(self, handle, /):
        stream = self._engine._stream
        assert handle == stream.cuda_stream and stream.inputs_ready
        assert self._scratch[0] and self._scratch[1] >= self.update_device_memory_size_for_shapes()
        stream.queued.append(self._write)
        return all(self._addresses.get(name) for name in self._engine._dtypes)

    def _fits(self, name, sizes):
        profile = self._engine._profiles[self._profile] if self._engine._profiles else {}
        low, _, high = profile.get(name, (sizes, sizes, sizes))
        return all(a <= b <= c for a, b, c in zip(low, sizes, high, strict=True))

    def _read(self, name):
        import torch

        tensor = torch.empty(self._shapes[name], dtype=self._engine._dtypes[name])
        ctypes.memmove(tensor.data_ptr(), self._addresses[name], math.prod(tensor.shape) * tensor.itemsize)
        return tensor

    def _write(self):
        ctypes.memset(self._scratch[0], 0xFF, self._scratch[1])
        for name, result in self._results.items():
            result = result.contiguous()
            ctypes.memmove(self._addresses[name], result.data_ptr(), result.nbytes)


@pytest.fixture
def trt():
    """The real TensorRT-RTX."""
    from enginegate.backends.tensorrt.library import load_tensorrt

    return load_tensorrt(on_gpu=False)


@pytest.fixture
def fake_runtime(trt, monkeypatch):
    """Makes a TensorrtRuntime whose engine computes a function, given the dtypes of its inputs and outputs."""
    import torch

    from enginegate.backends.tensorrt.layout import SerializedEngine
    from enginegate.backends.tensorrt.runtime import TensorrtRuntime

    for fake in (ICudaEngine, IExecutionContext):
        invented = {name for name in vars(fake) if name[0] != "_"} - set(dir(getattr(trt.api, fake.__name__)))
        assert not invented

    def fake_runtime(compute, inputs, outputs, profiles=(), **kinds):
        stream = Stream()
        monkeypatch.setattr(torch.cuda, "Stream", lambda device: stream)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
        engine = ICudaEngine(trt.api, stream, compute, inputs, outputs, profiles, **kinds)
        runtime = types.SimpleNamespace(deserialize_cuda_engine=lambda data: engine)
        monkeypatch.setattr(trt.api, "Runtime", lambda logger: runtime)
        return TensorrtRuntime(trt, SerializedEngine(b"", profiles), torch.device("cpu"))

    return fake_runtime
