"""Builds and runs the C++ tests and benchmarks of a TensorRT-LLM source checkout."""

from enginegate.native.commands import plan_rows
from enginegate.native.planner import NativePlan, Selection, plan_native
from enginegate.native.runner import NativeRunner

__all__ = ["NativePlan", "NativeRunner", "Selection", "plan_native", "plan_rows"]
