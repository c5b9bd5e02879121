import pytest
import torch

from enginegate.backends.tensorrt.layout import SerializedEngine
from enginegate.backends.tensorrt.runtime import TensorrtRuntime
from enginegate.errors import CheckFailed, InputError

X, Y = {"x": torch.float32}, {"y": torch.float32}
PROFILES = [{"x": ((0, 3), (2, 3), (4, 3))}, {"x": ((5, 3), (8, 3), (9, 3))}]


@pytest.fixture
def doubling(fake_runtime):
    return fake_runtime(lambda inputs: {"y": inputs["x"] * 2}, X, Y, PROFILES)


def test_each_call_takes_the_profile_that_fits_and_keeps_its_own_outputs(doubling):
    inputs = [torch.rand(rows, 3) for rows in (2, 8, 0, 2)]
    outputs = [doubling({"x": x})["y"] for x in inputs]
    assert all(torch.equal(y, x * 2) for x, y in zip(inputs, outputs, strict=True))


@pytest.mark.parametrize("view", [lambda x: x[1:], lambda x: x.T], ids=["unaligned", "strided"])
def test_views_are_copied(doubling, view):
    x = view(torch.rand(3, 3))
    assert torch.equal(doubling({"x": x})["y"], x * 2)


def test_an_output_shape_can_be_overridden(doubling):
    x = torch.rand(2, 3)
    assert torch.equal(doubling({"x": x}, {"y": (6,)})["y"], x.flatten() * 2)


def test_a_shape_tensor_chooses_the_profile_by_its_values(fake_runtime):
    profiles = [{"size": ((1,), (2,), (3,))}, {"size": ((4,), (5,), (6,))}]
    inputs, outputs = {"size": torch.int32}, {"y": torch.bfloat16}
    run = fake_runtime(
        lambda given: {"y": torch.ones(given["size"].tolist()).bfloat16()},
        *(inputs, outputs, profiles),
        shape_tensors=["size"],
    )
    assert run({"size": torch.tensor([5], dtype=torch.int32)})["y"].tolist() == [1] * 5


def test_a_shape_that_depends_on_the_data_must_be_given(fake_runtime):
    run = fake_runtime(lambda inputs: {"y": inputs["x"][inputs["x"] > 0]}, X, Y, data_dependent=["y"])
    inputs = {"x": torch.tensor([1.0, -2, 3])}
    with pytest.raises(InputError, match="Give it in output_shapes"):
        run(inputs)
    assert run(inputs, {"y": (2,)})["y"].tolist() == [1, 3]


@pytest.mark.parametrize(
    ("inputs", "shapes", "complaint"),
    [
        ({}, {}, "needs the input x"),
        ({"xx": torch.rand(2, 3)}, {}, "unknown input 'xx'. Did you mean 'x'"),
        ({"x": torch.rand(2, 3)}, {"z": (1,)}, "unknown output 'z'"),
        ({"x": torch.rand(2, 3).half()}, {}, "takes x as torch.float32, not torch.float16"),
        ({"x": torch.rand(10, 3)}, {}, r"profile 1 takes x from \(5, 3\) to \(9, 3\), not \(10, 3\)"),
        ({"x": torch.rand(2, 3)}, {"y": (5,)}, r"the engine writes \(2, 3\)"),
        ({"x": torch.rand(2, 3)}, {"y": (7,)}, r"the engine writes \(2, 3\)"),
    ],
)
def test_bad_input_is_explained(doubling, inputs, shapes, complaint):
    with pytest.raises(InputError, match=complaint):
        doubling(inputs, shapes)


def test_the_real_runtime_says_why_it_refuses_an_engine(trt, monkeypatch):
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    with pytest.raises(CheckFailed, match=r"could not load the engine\. .*Error"):
        TensorrtRuntime(trt, SerializedEngine(b"no engine" * 100), torch.device("cpu"))
