"""Runs the exported graph with ONNX Runtime on the CPU, where no GPU can run the engine that was built from it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from onnx import TensorProto, helper

_HALF = {TensorProto.FLOAT16: torch.float16, TensorProto.BFLOAT16: torch.bfloat16}


class OnnxRuntime:
    """An ONNX graph, which is called as a TensorrtRuntime is."""

    def __init__(self, file: Path) -> None:
        # The exporter leaves a few tensors without a type.
        model = onnx.shape_inference.infer_shapes(onnx.load(file, load_external_data=False))
        self._outputs = {value.name: _HALF.get(value.type.tensor_type.elem_type) for value in model.graph.output}
        """For each output, its half-precision dtype, or None if it has another."""
        _widen(model.graph)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(file.parent))
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def __call__(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        feed = {}
        for name, tensor in inputs.items():
            if tensor.dtype in _HALF.values():
                tensor = tensor.float()
            feed[name] = tensor.numpy()
        arrays = zip(self._outputs.items(), self._session.run(None, feed), strict=True)
        return {name: torch.from_numpy(array).to(dtype=half) for (name, half), array in arrays}

    def close(self) -> None:
        del self._session


def _widen(graph: Any) -> None:
    """Rewrite the graph so that each half-precision operator computes in float32, and its result is rounded.

    The CPU has few half-precision kernels.
    """
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info, *graph.output)}
    types |= {weights.name: weights.data_type for weights in graph.initializer}
    halves = {name: kind for name, kind in types.items() if kind in _HALF}
    if not halves:
        return
    nodes = []

    def cast(source: str, target: str, kind: int) -> None:
        nodes.append(helper.make_node("Cast", [source], [target], to=kind))

    # From here on, each of those names is a float32 tensor that holds half-precision values.
    for weights in graph.initializer:
        name = weights.name
        if name in halves:
            weights.name = f"{name}/half"
            cast(weights.name, name, TensorProto.FLOAT)
    for node in graph.node:
        made = [name for name in node.output if name in halves]
        node.output[:] = [f"{name}/exact" if name in made else name for name in node.output]
        nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
        for name in made:
            cast(f"{name}/exact", f"{name}/half", halves[name])
            cast(f"{name}/half", name, TensorProto.FLOAT)
    del graph.node[:], graph.value_info[:]
    graph.node.extend(nodes)
    for value in (*graph.input, *graph.output):
        if value.name in halves:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
