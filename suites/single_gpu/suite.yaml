version: 1
description: Every architecture and precision on one device

smoke:
  - {model: smollm2-135m, dtype: float32}
  - {model: pythia-14m, dtype: float32, beams: 2}
  - {model: mini-llama, dtype: bfloat16, beams: 4}
  - {model: mini-phi3, dtype: float16, attention: eager, prefill_chunk: 64}
  - {model: mini-mixtral, dtype: float16}

tasks:
  - {kind: summarization, models: [smollm2-135m], tier: pr}
  - {kind: exact_match, models: [smollm2-135m], tier: pr}

matrices:
  - models: [smollm2-135m, mini-llama, mini-phi, mini-phi3, mini-phimoe, mini-mixtral, mini-gpt2, mini-gptj, mini-glm]
    axes:
      dtype: [float32, float16, bfloat16]
      attention: [fused, eager]
      beams: [1, 2, 4]
  # In half precision Pythia's own noise would hide any defect, so the gate could only say inconclusive.
  - models: [pythia-14m, pythia-70m]
    axes:
      attention: [fused, eager]
      beams: [1, 4]

rules:
  # GPT-J has only the eager kernel.
  - when: {model: mini-gptj}
    set: {attention: eager}
