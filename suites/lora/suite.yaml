version: 1
description: Several adapters and the base model in one batch, also over FP8

smoke:
  - {model: pythia-14m, dtype: float32, lora: 3}
  - {model: mini-phi3, dtype: float16, lora: 3}
  - {model: mini-llama, dtype: bfloat16, quant: fp8, kv_cache: fp8, lora: 2}

matrices:
  - models: [smollm2-135m, mini-llama, mini-phi, mini-phi3, mini-phimoe, mini-mixtral, mini-gpt2, mini-gptj, mini-glm]
    axes:
      dtype: [float16, bfloat16]
      quant: [none, fp8]
      lora: [3]
  - models: [pythia-14m, pythia-70m]
    axes: {lora: 3}
