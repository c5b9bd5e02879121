"""Real builds with TensorRT-RTX."""

import types

import numpy as np
import pytest

from enginegate.artifacts.store import Store
from enginegate.backends.tensorrt.builder import build
from enginegate.errors import CheckFailed, InputError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

PROFILE = {"x": ((0, 16), (4, 16), (8, 16))}


def relu(dtype="FLOAT"):
    def define(api, network):
        x = network.add_input("x", getattr(api.DataType, dtype), (-1, 16))
        network.mark_output(network.add_activation(x, api.ActivationType.RELU).get_output(0))

    return define


def quantized(dtype):
    def define(api, network):
        value = np.array(0.5, np.float32)
        x, scale = network.add_input("x", api.float32, (-1, 16)), network.add_constant((), value).get_output(0)
        codes = network.add_quantize(x, scale, getattr(api.DataType, dtype)).get_output(0)
        network.mark_output(network.add_dequantize(codes, scale, api.float32).get_output(0))
        return value

    return define


def reshaping(api, network):
    shuffle = network.add_shuffle(network.add_input("x", api.float32, (4, 4)))
    shuffle.set_input(1, network.add_input("shape", api.int64, (2,)))
    network.mark_output(shuffle.get_output(0))


@pytest.fixture
def seen(trt, monkeypatch):
    """The flags that the network was made with, and the config that it was built with."""
    seen = types.SimpleNamespace()

    class Builder(trt.api.Builder):
        def create_network(self, flags):
            seen.network_flags = flags
            return super().create_network(flags)

        def build_serialized_network(self, network, config):
            seen.builder, seen.config = self, config
            return super().build_serialized_network(network, config)

    monkeypatch.setattr(trt.api, "Builder", Builder)
    return seen


@pytest.mark.parametrize(
    ("network", "options"),
    [
        (relu("HALF"), {"precision": "float16"}),
        (relu("BF16"), {"precision": "bfloat16"}),
        (quantized("INT8"), {"int8": True}),
        (quantized("FP8"), {"fp8": True}),
    ],
    ids=["float16", "bfloat16", "int8", "fp8"],
)
def test_a_precision_builds_only_if_the_network_has_it(trt, network, options):
    assert build(trt, network, profiles=[PROFILE], **options).data.nbytes > 1000
    with pytest.raises(InputError, match="takes every precision from the network"):
        build(trt, relu(), profiles=[PROFILE], **options)


def test_the_settings_reach_the_builder(trt, seen):
    build(trt, relu(), profiles=[PROFILE, PROFILE], workspace_bytes=1 << 24)
    assert seen.network_flags == 1 << int(trt.api.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    assert seen.config.num_optimization_profiles == 2
    assert seen.config.get_memory_pool_limit(trt.api.MemoryPoolType.WORKSPACE) == 1 << 24
    assert not seen.config.get_flag(trt.api.BuilderFlag.TF32)
    build(trt, relu(), profiles=[PROFILE], tf32=True)
    assert seen.config.get_flag(trt.api.BuilderFlag.TF32)


def test_tensorrt_10_is_given_precision_flags_and_a_weakly_typed_network(trt, seen, monkeypatch):
    real = trt.api.BuilderFlag
    # Two flags that TensorRT-RTX has stand in for the two that only TensorRT 10 has.
    flags = types.SimpleNamespace(TF32=real.TF32, FP16=real.STRICT_NANS, INT8=real.SPARSE_WEIGHTS)
    monkeypatch.setattr(trt.api, "BuilderFlag", flags)
    monkeypatch.delattr(trt.api.IBuilderConfig, "set_compute_capability")
    build(trt, relu(), profiles=[PROFILE], precision="float16", int8=True)
    assert (seen.network_flags, seen.config.flags) == (0, 1 << int(flags.FP16) | 1 << int(flags.INT8))


def test_a_shape_tensor_takes_its_values_from_the_profile(trt):
    assert build(trt, reshaping, profiles=[{"shape": ((2, 8),) * 3}]).data.nbytes
    with pytest.raises(CheckFailed, match=r"could not build the engine\. .*volume"):
        build(trt, reshaping, profiles=[{"shape": ((3, 8),) * 3}])


def test_tensorrt_11_builds_strongly_typed_and_replaces_a_damaged_timing_cache(trt, seen, monkeypatch):
    monkeypatch.delattr(trt.api.IBuilderConfig, "set_compute_capability")
    offered, create = [], trt.api.IBuilderConfig.create_timing_cache

    def refusing(config, data):
        offered.append(data)
        return None if data == b"damaged" else create(config, data)

    monkeypatch.setattr(trt.api.IBuilderConfig, "create_timing_cache", refusing)
    build(trt, relu("HALF"), profiles=[PROFILE], precision="float16")
    assert seen.network_flags == 1 << int(trt.api.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    (file,) = (path for path in Store().folder("timing-caches").iterdir() if not path.suffix)
    file.write_bytes(b"damaged")
    build(trt, relu(), profiles=[PROFILE])
    assert offered[-2:] == [b"damaged", b""]
    assert file.read_bytes() != b"damaged"


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"profiles": []}, "needs the minimum, optimal and maximum of x"),
        ({"profiles": [PROFILE | {"y": PROFILE["x"]}]}, "unknown input 'y'"),
        ({"profiles": [{"x": PROFILE["x"][::-1]}]}, "in rising order"),
        ({"precision": "float61"}, "Did you mean 'float16'"),
        ({"workspace_bytes": -1}, "0 or more"),
    ],
)
def test_bad_options_are_explained(trt, options, complaint):
    with pytest.raises(InputError, match=complaint):
        build(trt, relu(), **options)


def test_a_bad_onnx_file_is_explained(trt, tmp_path):
    with pytest.raises(InputError, match="no ONNX file"):
        build(trt, tmp_path / "model.onnx")
    (tmp_path / "model.onnx").write_text("not a graph")
    with pytest.raises(CheckFailed, match="could not parse"):
        build(trt, tmp_path / "model.onnx")
