"""The worker's side of the `build_engine` and `run_engine` fixtures."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from enginegate.backends.tensorrt.builder import Network, build
from enginegate.backends.tensorrt.layout import SerializedEngine, Sizes
from enginegate.backends.tensorrt.library import load_tensorrt
from enginegate.backends.tensorrt.runtime import TensorrtRuntime, Tensors
from enginegate.errors import Unsupported


def build_engine(network: Network, **options: Any) -> SerializedEngine:
    return build(load_tensorrt(torch.cuda.is_available()), network, **options)


def run_engine(plan: SerializedEngine, inputs: Tensors, output_shapes: Mapping[str, Sizes] | None = None) -> Tensors:
    trt = load_tensorrt(torch.cuda.is_available())
    if not trt.runs_here:
        raise Unsupported(f"the engine was built and not executed: this case has no GPU that {trt.name} runs on")
    with contextlib.closing(TensorrtRuntime(trt, plan, torch.device("cuda"))) as runtime:
        return runtime(inputs, output_shapes)
