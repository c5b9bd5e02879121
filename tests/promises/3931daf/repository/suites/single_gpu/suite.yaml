# yaml-language-server: $schema=../suite.schema.json
version: 1
description: The model on one device
parallel: true
smoke:
- {model: model, dtype: float32, backends: torch}
matrices:
- models: [model]
  backends: torch
  axes:
    dtype: float32
    beams: [1, 4]
