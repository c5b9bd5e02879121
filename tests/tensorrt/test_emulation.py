import onnx
import pytest
import torch
from onnx import TensorProto, helper

from enginegate.backends.tensorrt.emulation import OnnxRuntime


@pytest.mark.parametrize(
    ("kind", "dtype"), [(TensorProto.FLOAT16, torch.float16), (TensorProto.BFLOAT16, torch.bfloat16)]
)
def test_every_operator_rounds_and_overflows_in_half_precision(tmp_path, kind, dtype):
    x, y = (helper.make_tensor_value_info(name, kind, [256]) for name in ("x", "y"))
    nodes = [helper.make_node("Mul", ["x", "x"], ["square"]), helper.make_node("Sub", ["square", "x"], ["y"])]
    graph = helper.make_graph(nodes, "test", [x], [y])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10), tmp_path / "m.onnx")
    values = torch.linspace(1, 300, 256).to(dtype)
    assert torch.equal(OnnxRuntime(tmp_path / "m.onnx")({"x": values})["y"], values * values - values)
