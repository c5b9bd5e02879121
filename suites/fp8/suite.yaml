version: 1
description: FP8 weights, activations and KV cache

smoke:
  - {model: pythia-14m, dtype: float32, quant: fp8}
  - {model: mini-llama, dtype: bfloat16, quant: fp8, kv_cache: fp8}
  - {model: mini-phi3, dtype: float16, quant: fp8}

tasks:
  - {kind: exact_match, models: [smollm2-135m], tier: pr}

matrices:
  - models: [smollm2-135m, mini-llama, mini-phi, mini-phi3, mini-phimoe, mini-mixtral, mini-gpt2, mini-gptj, mini-glm]
    axes:
      dtype: [float16, bfloat16]
      quant: [none, fp8]
      kv_cache: [none, fp8]
    exclude:
      - {quant: none, kv_cache: none}
  # An FP8 cache makes Pythia too noisy to judge.
  - models: [pythia-14m]
    axes: {quant: fp8}
