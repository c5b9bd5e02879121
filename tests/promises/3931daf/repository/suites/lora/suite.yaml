# yaml-language-server: $schema=../suite.schema.json
version: 1
description: Several adapters and the base model in one batch
parallel: true
smoke:
- {model: model, dtype: float32, lora: 3, backends: torch}
matrices:
- models: [model]
  backends: torch
  axes:
    dtype: float32
    lora: [3]
