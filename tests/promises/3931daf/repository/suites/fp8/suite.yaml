# yaml-language-server: $schema=../suite.schema.json
version: 1
description: FP8 weights and activations
parallel: true
smoke:
- {model: model, dtype: float32, quant: fp8, backends: torch}
matrices:
- models: [model]
  backends: torch
  axes:
    dtype: float32
    quant: [fp8]
