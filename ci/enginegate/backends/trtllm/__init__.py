"""TensorRT-LLM. Every command and call is first built as data, which `plan` prints and `doctor` checks."""
