version: 1
description: INT8 and INT4 recipes

smoke:
  - {model: pythia-14m, dtype: float32, quant: int8_wo}
  - {model: pythia-14m, dtype: float32, quant: int4_awq}
  - {model: mini-llama, dtype: bfloat16, quant: int4_awq}
  - {model: mini-phi, dtype: float16, quant: int8_sq}

tasks:
  - {kind: exact_match, models: [smollm2-135m], tier: pr}

matrices:
  - models: [smollm2-135m, mini-llama, mini-phi, mini-phi3, mini-gpt2, mini-gptj, mini-glm]
    axes:
      dtype: [float16, bfloat16]
      quant: [int8_wo, int8_sq, int4_awq]
      kv_cache: [none, fp8]
  - models: [pythia-14m, pythia-70m]
    axes:
      quant: [int8_wo, int8_sq, int4_awq]
