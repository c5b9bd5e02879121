# yaml-language-server: $schema=../suite.schema.json
version: 1
description: INT8 and INT4
parallel: true
smoke:
- {model: model, dtype: float32, quant: int4_awq, backends: torch}
matrices:
- models: [model]
  backends: torch
  axes:
    dtype: float32
    quant: [int4_awq, int8_wo, int8_sq]
