# yaml-language-server: $schema=../suite.schema.json
version: 1
description: The model split across ranks
parallel: true
smoke:
- {model: model, dtype: float32, tp: 2, backends: torch}
matrices:
- models: [model]
  backends: torch
  axes:
    dtype: float32
    tp: [2]
- models: [model]
  backends: torch
  axes:
    dtype: float32
    pp: [2]
