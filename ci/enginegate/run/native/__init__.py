"""Builds and runs the C++ tests and benchmarks of a TensorRT-LLM source checkout."""
