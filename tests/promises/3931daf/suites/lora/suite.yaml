# yaml-language-server: $schema=../suite.schema.json
version: 1
description: Several adapters and the base model in one batch, also over FP8
parallel: true

smoke:
  - {model: pythia-14m, dtype: float32, lora: 3, backends: &small [torch, tensorrt]}
  - {model: mini-phi3, dtype: float16, lora: 3, backends: *small}
  - {model: mini-llama, dtype: bfloat16, quant: fp8, kv_cache: fp8, lora: 2, backends: *small}
  - {model: tinyllama, dtype: float16, lora: 3, backends: trtllm}

matrices:
  - models: [smollm2-135m, mini-llama, mini-phi, mini-phi3, mini-phimoe, mini-mixtral, mini-gpt2, mini-gptj, mini-glm]
    backends: *small
    axes:
      dtype: [float16, bfloat16]
      quant: [none, fp8]
      lora: [3]
  - models: [pythia-14m, pythia-70m]
    backends: *small
    axes: {lora: 3}
  - models: [phi-2, phi-3-mini-128k, phi-3-small-128k, phi-3.5-mini, phi-3.5-moe, phi-4-mini]
    backends: trtllm
    axes:
      dtype: bfloat16
      quant: fp8
      kv_cache: fp8
      calibration_samples: 512
      lora: 2
      lora_rank: 8
      lora_dtype: bfloat16
    needs: {min_sm: 89, max_sm: 99}
  - models: [phi-3-mini-4k-ru]
    backends: trtllm
    axes: {dtype: float16, quant: [none, fp8], max_batch_size: 8}
  - models: [phi-4-mini]
    backends: trtllm
    axes: {dtype: bfloat16, runtime: pytorch, lora: 2, lora_rank: 8, lora_dtype: bfloat16}
    needs: {min_sm: 89, gpu_memory_gb: 80}

rules:
  - when: {model: phi-3.5-moe}
    needs: {gpu_memory_gb: 95}
  - when: {model: phi-3-mini-4k-ru, quant: fp8}
    set: {kv_cache: fp8, calibration_samples: 512}
    needs: {min_sm: 89, max_sm: 99}
