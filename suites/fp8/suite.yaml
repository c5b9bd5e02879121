# yaml-language-server: $schema=../suite.schema.json
version: 1
description: FP8 weights, activations and KV cache
parallel: true

smoke:
  - {model: pythia-14m, dtype: float32, quant: fp8, backends: &small [torch, tensorrt]}
  - {model: mini-llama, dtype: bfloat16, quant: fp8, kv_cache: fp8, backends: *small}
  - {model: mini-phi3, dtype: float16, quant: fp8, backends: *small}
  - {model: tinyllama, dtype: bfloat16, quant: fp8, kv_cache: fp8, backends: trtllm}

tasks:
  - {kind: exact_match, models: [smollm2-135m], tier: pr}
  # Upstream scores 40 batches of 16 articles.
  - {kind: summarization, data: cnn_dailymail, tier: nightly, floor: 22, samples: 640, models: [phi-2]}
  - kind: summarization
    data: cnn_dailymail
    tier: nightly
    floor: 24
    samples: 640
    models: [phi-3-mini-128k, phi-3-small-128k, phi-3.5-mini, phi-3.5-moe, phi-4-mini]

matrices:
  - models: [smollm2-135m, mini-llama, mini-phi, mini-phi3, mini-phimoe, mini-mixtral, mini-gpt2, mini-gptj, mini-glm]
    backends: *small
    axes:
      dtype: [float16, bfloat16]
      quant: [none, fp8]
      kv_cache: [none, fp8]
    exclude:
      - {quant: none, kv_cache: none}
  - models: [mini-qwen3, mini-gemma3, mini-qwen3-moe, mini-qwen3-next, mini-deepseek-v3, mini-gpt-oss, mini-nemotron-h]
    backends: torch
    axes: {dtype: bfloat16, quant: fp8}
    tier: nightly
  # An FP8 cache makes Pythia too noisy to judge.
  - models: [pythia-14m]
    backends: *small
    axes: {quant: fp8}
  - models: [phi-2, phi-3-mini-128k, phi-3-small-128k, phi-3.5-mini, phi-3.5-moe, phi-4-mini]
    backends: trtllm
    axes:
      dtype: [float16, bfloat16]
      quant: fp8
      kv_cache: fp8
      calibration_samples: 512
      max_batch_size: 16
      max_input_len: 3000
      max_seq_len: 3100
    needs: {min_sm: 89}
  - models: [gpt-j-6b]
    backends: trtllm
    axes: {dtype: float16, quant: fp8, kv_cache: fp8}
    tier: nightly
  - models: [llama-3.1-8b, qwen3-8b]
    backends: trtllm
    axes: {dtype: bfloat16, quant: fp8, kv_cache: [none, fp8], runtime: [auto, pytorch]}
    needs: {gpu_memory_gb: 40}
    tier: nightly

rules:
  - when: {model: phi-3.5-moe}
    needs: {gpu_memory_gb: 95}
  - when: {model: [phi-2, phi-3-mini-128k, phi-3-small-128k, phi-3.5-mini]}
    needs: {max_sm: 99}
