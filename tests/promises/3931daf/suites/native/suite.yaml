# yaml-language-server: $schema=../native.schema.json
version: 1
kind: native
description: The C++ tests and benchmarks of a TensorRT-LLM source checkout
timeout: 3600

checkout: [scripts/build_wheel.py, cpp/tests/CMakeLists.txt]

# Change one with --set NAME=VALUE. An argument that names an empty variable is dropped.
variables:
  cuda_architectures: ""      # such as 90-real or "80-real;90-real"; empty builds them all, for hours
  build_dir: "{source}/cpp/build"
  dist_dir: "{source}/build"
  trt_root: ""                # 1.2 only, where the default is /usr/local/tensorrt
  model_cache: "{models_root}"
  bench_model: TinyLlama/TinyLlama-1.1B-Chat-v1.0
  multi_gpu_filter: "*TP*:*PP*"
  scripts: cpp/tests/resources/scripts
  data: cpp/tests/resources/data
  models: cpp/tests/resources/models
  unit: "{build_dir}/tests/unit_tests"
  e2e: "{build_dir}/tests/e2e_tests"
  manager_benchmark: "{build_dir}/benchmarks/gptManagerBenchmark"
  gpt_engine: "{models}/rt_engine/gpt2/fp16_plugin_packed_paged/tp1-pp1-cp1-gpu"

features:
  engines:
    path: tensorrt_llm/_tensorrt_engine*
    lines: ["1.2"]
    otherwise: this checkout has no TensorRT engine backend, which 1.3 removed
  gptj:
    path: cpp/tests/resources/scripts/build_gptj_engines.py
    otherwise: this checkout has no GPT-J tests, which upstream dropped before 1.2
  layers:
    path: cpp/tests/unit_tests/layers
    lines: ["1.2"]
    otherwise: this checkout has no tests of the C++ decoding layers
  utils:
    path: cpp/tests/unit_tests/utils
    lines: ["1.2"]
    otherwise: this checkout has no unit tests of its test utilities
  bench_data:
    path: tensorrt_llm/bench/dataset/prepare_dataset.py
    lines: ["1.3"]
    otherwise: this checkout's trtllm-bench cannot prepare a data set

steps:
  - name: wheel
    timeout: 21600
    commands:
      - ["{python}", scripts/build_wheel.py, "--cuda_architectures={cuda_architectures}", "--build_dir={build_dir}",
         "--dist_dir={dist_dir}", "--trt_root={trt_root}", "--job_count={jobs}"]
    makes: {wheel: "{dist_dir}/tensorrt_llm-*.whl"}
  - name: install
    after: wheel
    commands:
      - ["{python}", -m, pip, install, "{wheel}"]
      # pip keeps an earlier build that has the same version.
      - ["{python}", -m, pip, install, --force-reinstall, --no-deps, "{wheel}"]
  - name: google_tests
    after: wheel
    timeout: 10800
    commands:
      - [cmake, --build, "{build_dir}", --parallel, "{jobs}", --target, google-tests]
  - name: lora_data
    after: install
    commands:
      - ["{python}", &lora "{scripts}/generate_test_lora_weights.py", "--out-dir={data}/lora-test-weights-tp1", --tp-size=1]
      - ["{python}", *lora, "--out-dir={data}/lora-test-weights-tp2", --tp-size=2]
      - ["{python}", *lora, "--out-dir={data}/multi_lora", --tp-size=2, --num-loras=128]
      - ["{python}", *lora, "--out-dir={data}/lora_prefetch/3", --target-file-name=model.lora_weights.npy,
         --config-file-name=model.lora_config.npy]
      - ["{python}", *lora, "--out-dir={data}/lora_prefetch/5", --target-file-name=model.lora_weights.npy,
         --config-file-name=model.lora_config.npy]

  # Unit tests
  - &unit {name: unit_common, after: [google_tests, lora_data], needs: {gpus: 1}, ctest: {folder: "{unit}/common"}}
  - {<<: *unit, name: unit_runtime, ctest: {folder: "{unit}/runtime"}}
  - {<<: *unit, name: unit_batch_manager, tier: pr, ctest: {folder: "{unit}/batch_manager"}}
  - {<<: *unit, name: unit_executor, tier: pr, ctest: {folder: "{unit}/executor"}}
  - {<<: *unit, name: unit_thop, tier: pr, ctest: {folder: "{unit}/thop"}}
  - {<<: *unit, name: unit_utils, tier: pr, only_with: utils, ctest: {folder: "{unit}/utils"}}
  - {<<: *unit, name: unit_layers, tier: pr, only_with: layers, ctest: {folder: "{unit}/layers"}}
  - {<<: *unit, name: unit_kernels, tier: pr, ctest: {folder: "{unit}/kernels", exclude: "[Ff][Pp]8"}}
  - {<<: *unit, name: unit_kernels_fp8, tier: pr, needs: {min_sm: 89}, ctest: {folder: "{unit}/kernels", include: "[Ff][Pp]8"}}

  # GPT-2
  - &engines
    name: gpt_engines
    tier: pr
    only_with: engines
    after: install
    needs: {gpus: 1}
    env: {PYTHONPATH: examples/gpt}
    commands:
      - ["{python}", "{scripts}/build_gpt_engines.py", "--model_cache={model_cache}", --clean]
  - &outputs
    name: gpt_outputs
    tier: pr
    after: gpt_engines
    needs: {gpus: 1}
    env: {PYTHONPATH: examples}
    commands:
      - ["{python}", "{scripts}/generate_expected_gpt_output.py", --clean]
      - ["{python}", examples/generate_xgrammar_tokenizer_info.py, "--model_dir={models}/gpt2", "--output_dir={data}/gpt2"]
      - ["{python}", *lora, "--out-dir={data}/lora-test-weights-gpt2-tp1", --tp-size=1, --hidden-size=768,
         --num-layers=12, --config-ids-filter=0, --no-generate-cache-pages]
  - &tests
    name: gpt_tests
    tier: pr
    after: [google_tests, lora_data, gpt_outputs]
    needs: {gpus: 1}
    ctest: {folder: "{e2e}", include: "Gpt[^j]", exclude: FP8|GptExecutor|GptTests}
  - {<<: *tests, name: gpt_executor_tests, ctest: {folder: "{e2e}", include: GptExecutor, exclude: FP8}}
  - {<<: *tests, name: gpt_decoder_tests, ctest: {folder: "{e2e}", include: GptTests, exclude: FP8}}

  # Llama
  - <<: *engines
    name: llama_engines
    env: {PYTHONPATH: examples/llama}
    commands:
      - ["{python}", "{scripts}/build_llama_engines.py", "--model_cache={model_cache}"]
  - <<: *outputs
    name: llama_outputs
    after: llama_engines
    commands:
      - ["{python}", "{scripts}/generate_expected_llama_output.py"]
      - &llama_tokenizer ["{python}", examples/generate_xgrammar_tokenizer_info.py, "--model_dir={models}/Llama-3.2-1B",
                          "--output_dir={data}/Llama-3.2-1B"]
  - {<<: *tests, name: llama_tests, after: [google_tests, lora_data, llama_outputs], ctest: {folder: "{e2e}", include: Llama, exclude: FP8}}

  # ChatGLM
  - <<: *engines
    name: chatglm_engines
    tier: nightly
    env: {PYTHONPATH: examples/chatglm}
    commands:
      - ["{python}", "{scripts}/build_chatglm_engines.py", "--model_cache={model_cache}"]
  - <<: *outputs
    name: chatglm_outputs
    tier: nightly
    after: chatglm_engines
    commands:
      - ["{python}", "{scripts}/generate_expected_chatglm_output.py"]
  - {<<: *tests, name: chatglm_tests, tier: nightly, after: [google_tests, chatglm_outputs], ctest: {folder: "{e2e}", include: ChatGlm, exclude: FP8}}

  # GPT-J, for a checkout that still has it
  - &gptj
    name: gptj_engines
    tier: nightly
    only_with: [engines, gptj]
    after: install
    needs: {gpus: 1}
    env: {PYTHONPATH: "examples/gptj:examples"}
    commands:
      - ["{python}", "{scripts}/build_gptj_engines.py", "--model_cache={model_cache}"]
      - ["{python}", "{scripts}/generate_expected_gptj_output.py"]
  - {<<: *tests, name: gptj_tests, tier: nightly, after: [google_tests, gptj_engines], ctest: {folder: "{e2e}", include: Gptj, exclude: FP8}}
  - <<: *gptj
    name: gptj_fp8_engines
    needs: {min_sm: 89}
    commands:
      - ["{python}", "{scripts}/build_gptj_engines.py", "--model_cache={model_cache}", --only_fp8]
      - ["{python}", "{scripts}/generate_expected_gptj_output.py", --only_fp8]
  - {name: gptj_fp8_tests, tier: nightly, after: [google_tests, gptj_fp8_engines], needs: {min_sm: 89}, ctest: {folder: "{e2e}", include: "Gptj.*FP8"}}

  # Several GPUs
  - {name: multi_gpu_mpi_utils, tier: pr, after: google_tests, needs: {gpus: 4}, ranks: 4, timeout: 300, gtest: {program: "{unit}/multi_gpu/mpiUtilsTest"}}
  - {name: multi_gpu_user_buffer, tier: pr, after: google_tests, needs: {gpus: 2}, ranks: 2, timeout: 300, gtest: {program: "{unit}/multi_gpu/userBufferTest"}}
  - <<: *engines
    name: llama_multi_gpu_engines
    tier: nightly
    needs: {gpus: 4}
    env: {PYTHONPATH: examples/llama}
    commands:
      - ["{python}", "{scripts}/build_llama_engines.py", "--model_cache={model_cache}", --only_multi_gpu]
      - *llama_tokenizer
  - &ranked_outputs
    <<: *outputs
    name: llama_multi_gpu_outputs_2
    tier: nightly
    after: llama_multi_gpu_engines
    needs: {gpus: 4}
    ranks: 2
    commands:
      - ["{python}", "{scripts}/generate_expected_llama_output.py", --only_multi_gpu]
  - {<<: *ranked_outputs, name: llama_multi_gpu_outputs_4, ranks: 4}
  - &ranked
    name: llama_multi_gpu_decoder
    tier: nightly
    after: [google_tests, lora_data, llama_multi_gpu_outputs_2, llama_multi_gpu_outputs_4]
    needs: {gpus: 4}
    ranks: 4
    gtest: {program: "{e2e}/batch_manager/trtGptModelRealDecoderTest", filter: "{multi_gpu_filter}"}
  - <<: *ranked
    name: llama_multi_gpu_executor
    env: {RUN_LLAMA_MULTI_GPU: "true"}
    gtest: {program: "{e2e}/executor/executorTest", filter: "*LlamaExecutorTest*LeaderMode*:*LlamaMultiExecutorTest*LeaderMode*"}

  # Benchmarks of the C++ executor, on the GPT-2 engine
  - name: bench_programs
    tier: nightly
    only_with: engines
    after: wheel
    commands:
      - [cmake, --build, "{build_dir}", --parallel, "{jobs}", --target, benchmarks]
  - name: gpt_bench_data
    tier: nightly
    after: gpt_engines
    commands:
      - ["{python}", benchmarks/cpp/prepare_dataset.py, "--tokenizer={models}/gpt2", "--output={build_dir}/gpt_even.json",
         token-norm-dist, --num-requests=64, --input-mean=128, --input-stdev=0, --output-mean=20, --output-stdev=0]
      - ["{python}", benchmarks/cpp/prepare_dataset.py, "--tokenizer={models}/gpt2", "--output={build_dir}/gpt_ragged.json",
         token-norm-dist, --num-requests=256, --input-mean=128, --input-stdev=30, --output-mean=20, --output-stdev=4]
  - &manager
    name: gpt_bench_fixed_batch
    tier: nightly
    after: [bench_programs, gpt_bench_data]
    needs: {gpus: 1}
    timeout: 600
    figures: {tokens_per_second: 'token_throughput\(token/sec\) (\S+)'}
    fails_on: 'num_error_samples [1-9]\d*'
    commands:
      - ["{manager_benchmark}", "--engine_dir={gpt_engine}", --type=IFB, --api=executor,
         "--dataset={build_dir}/gpt_even.json", --static_emulated_batch_size=8]
  - <<: *manager
    name: gpt_bench_inflight
    commands:
      - ["{manager_benchmark}", "--engine_dir={gpt_engine}", --type=IFB, --api=executor, "--dataset={build_dir}/gpt_ragged.json"]
  # The executor refuses --type V1. Static batching is a policy of its scheduler.
  - <<: *manager
    name: gpt_bench_static
    commands:
      - ["{manager_benchmark}", "--engine_dir={gpt_engine}", --type=IFB, --api=executor,
         "--dataset={build_dir}/gpt_ragged.json", --scheduler_policy=static_batch]

  # Benchmarks of the PyTorch runtime. trtllm-bench offers no static policy.
  - name: torch_bench_data
    tier: nightly
    only_with: bench_data
    after: install
    needs: {gpus: 1}
    commands:
      - [trtllm-bench, "--model={bench_model}", prepare-dataset, "--output={build_dir}/torch_even.jsonl",
         token-norm-dist, --num-requests=64, --input-mean=128, --input-stdev=0, --output-mean=20, --output-stdev=0]
      - [trtllm-bench, "--model={bench_model}", prepare-dataset, "--output={build_dir}/torch_ragged.jsonl",
         token-norm-dist, --num-requests=256, --input-mean=128, --input-stdev=30, --output-mean=20, --output-stdev=4]
  - &bench
    name: torch_bench_fixed_batch
    tier: nightly
    after: torch_bench_data
    needs: {gpus: 1}
    figures: {tokens_per_second: 'Total Output Throughput \(tokens/sec\):\s+(\S+)'}
    commands:
      - [trtllm-bench, "--model={bench_model}", throughput, --backend=pytorch, "--dataset={build_dir}/torch_even.jsonl",
         --concurrency=8]
  - <<: *bench
    name: torch_bench_inflight
    commands:
      - [trtllm-bench, "--model={bench_model}", throughput, --backend=pytorch, "--dataset={build_dir}/torch_ragged.jsonl"]
