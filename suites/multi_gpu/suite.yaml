version: 1
description: Tensor, pipeline and expert parallelism across MPI ranks

smoke:
  - {model: pythia-14m, dtype: float32, tp: 2}
  - {model: smollm2-135m, dtype: float32, pp: 2}
  - {model: mini-llama, dtype: float32, tp: 2}
  - {model: mini-llama, dtype: bfloat16, pp: 2, beams: 2}
  - {model: mini-mixtral, dtype: float32, tp: 2, ep: 2}

matrices:
  # The layouts of test_runtime.py. With so few axes, the pr tier takes them all.
  - models: [mini-llama]
    axes: {tp: [1, 2], pp: [1, 2]}
    exclude:
      - {tp: 1, pp: 1}
  - models: [mini-llama, mini-phi3, mini-mixtral, mini-glm]
    axes:
      dtype: [float32, float16, bfloat16]
      tp: [1, 2]
      pp: [1, 2]
      beams: [1, 4]
    exclude:
      - {tp: 1, pp: 1}
  - models: [pythia-14m, pythia-70m, mini-phi, mini-phimoe]
    axes: {tp: 2, beams: [1, 4]}
  - models: [smollm2-135m]
    axes:
      tp: [1, 2, 3]
      pp: [1, 2]
    exclude:
      - {tp: 1, pp: 1}
      - {tp: [2, 3], pp: 2}
  - models: [mini-mixtral, mini-phimoe]
    axes: {tp: 2, ep: 2, dtype: [float32, float16]}
  # These fail on the torch backend, and should: transformers' pipeline stages are wrong for them (docs/backends.md).
  - models: [pythia-70m, mini-phi]
    axes: {pp: 2}
    tier: nightly
