# yaml-language-server: $schema=../suite.schema.json
version: 1
description: Latency, throughput and memory, against accepted runs and against another configuration

# Timings need a quiet machine and a baseline. Remove this line to put the suite in `make smoke` and the pipelines.
only_when_named: true

server:
  command: [trtllm-serve, "{model}", --host, "{host}", --port, "{port}", --max_batch_size, "{max_batch_size}"]

smoke:
  - {model: mini-llama, dtype: float32, backends: &small [torch, tensorrt]}
  - {model: tinyllama, dtype: bfloat16, backends: [trtllm, openai]}

matrices:
  - models: [smollm2-135m]
    backends: *small
    axes: {dtype: bfloat16}
    needs: {gpus: 1}
  - models: [smollm2-135m]
    backends: torch
    axes: {dtype: bfloat16, quant: [fp8, int8_wo]}
    needs: {gpus: 1}
    tier: nightly
  - models: [tinyllama]
    backends: trtllm
    axes: {dtype: bfloat16, quant: [none, fp8]}
  - models: [llama-2-7b]
    backends: trtllm
    axes: {dtype: float16, quant: [none, fp8, int4_awq], tp: [1, 2]}
    needs: {gpu_memory_gb: 80}
    tier: nightly
