# yaml-language-server: $schema=../suite.schema.json
version: 1
description: INT8 and INT4 recipes
parallel: true

smoke:
  - {model: pythia-14m, dtype: float32, quant: int8_wo, backends: &small [torch, tensorrt]}
  - {model: pythia-14m, dtype: float32, quant: int4_awq, backends: *small}
  - {model: mini-llama, dtype: bfloat16, quant: int4_awq, backends: *small}
  - {model: mini-phi, dtype: float16, quant: int8_sq, backends: *small}
  - {model: tinyllama, dtype: float16, quant: int4_awq, backends: trtllm}

tasks:
  - {kind: exact_match, models: [smollm2-135m], tier: pr}

matrices:
  - models: [smollm2-135m, mini-llama, mini-phi, mini-phi3, mini-gpt2, mini-gptj, mini-glm]
    backends: *small
    axes:
      dtype: [float16, bfloat16]
      quant: [int8_wo, int8_sq, int4_awq]
      kv_cache: [none, fp8]
  - models: [pythia-14m, pythia-70m]
    backends: *small
    axes:
      quant: [int8_wo, int8_sq, int4_awq]
  - models: [tinyllama]
    backends: trtllm
    axes:
      dtype: [float16, bfloat16]
      quant: [int8_wo, int8_sq, int4_awq, w4a8_awq, nvfp4]
      kv_cache: [none, fp8]
