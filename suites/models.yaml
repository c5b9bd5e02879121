# yaml-language-server: $schema=models.schema.json
# The models that suites may name. docs/suites.md describes every key.
version: 1
models:
  smollm2-135m:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
    shape: {family: llama, layers: 30, heads: 9, kv_heads: 3, hidden: 576, intermediate: 1536, vocab: 49152, positions: 8192, size: 134515008}
    lora_targets: [q_proj, k_proj, v_proj, down_proj]
  pythia-14m:
    source: EleutherAI/pythia-14m
    revision: cf967c0a9a04383db6f7b1108d86b2962634b4ac
    shape: {family: gpt_neox, layers: 6, heads: 4, kv_heads: 4, hidden: 128, intermediate: 512, vocab: 50304, positions: 2048, size: 14067712}
  pythia-70m:
    source: EleutherAI/pythia-70m
    revision: a39f36b100fe8a5377810d56c3f4789b9c53ac42
    shape: {family: gpt_neox, layers: 6, heads: 8, kv_heads: 8, hidden: 512, intermediate: 2048, vocab: 50304, positions: 2048, size: 70426630}

  # Seeded and made on the spot, so they need no network.
  mini-llama: {miniature: llama}
  mini-phi: {miniature: phi, lora_targets: [q_proj, k_proj, v_proj]}
  mini-phi3: {miniature: phi3, lora_targets: [qkv_proj]}
  mini-phimoe: {miniature: phimoe, lora_targets: [q_proj, k_proj, v_proj]}
  mini-mixtral: {miniature: mixtral, lora_targets: [q_proj, k_proj, v_proj]}
  mini-gpt2: {miniature: gpt2}
  mini-gptj: {miniature: gptj}
  mini-glm: {miniature: glm}
  mini-qwen3: {miniature: qwen3}
  mini-qwen3-moe: {miniature: qwen3_moe}
  mini-qwen3-next: {miniature: qwen3_next}
  mini-deepseek-v3: {miniature: deepseek_v3}
  mini-deepseek-v32: {miniature: deepseek_v32}
  mini-gpt-oss: {miniature: gpt_oss}
  mini-gemma3: {miniature: gemma3}
  mini-nemotron-h: {miniature: nemotron_h}
  mini-lfm2: {miniature: lfm2}

  # Current models, for the nightly tier of the trtllm backend.
  llama-3.1-8b:
    source: meta-llama/Llama-3.1-8B-Instruct
    shape: {family: llama, layers: 32, heads: 32, kv_heads: 8, hidden: 4096, intermediate: 14336, vocab: 128256, positions: 131072,
            size: 8030261248}
    lora_targets: [q_proj, k_proj, v_proj]
  llama-3.3-70b:
    source: meta-llama/Llama-3.3-70B-Instruct
    shape: {family: llama, layers: 80, heads: 64, kv_heads: 8, hidden: 8192, intermediate: 28672, vocab: 128256, positions: 131072,
            size: 70553706496}
  qwen3-8b:
    source: Qwen/Qwen3-8B
    shape: {family: qwen3, layers: 36, heads: 32, kv_heads: 8, hidden: 4096, intermediate: 12288, vocab: 151936, positions: 40960,
            size: 8190735360}
    lora_targets: [q_proj, k_proj, v_proj]
  qwen3-30b-a3b:
    source: Qwen/Qwen3-30B-A3B
    shape: {family: qwen3_moe, layers: 48, heads: 32, kv_heads: 4, hidden: 2048, intermediate: 6144, vocab: 151936, positions: 40960,
            size: 30532122624, experts: 128}
  deepseek-v3.1:
    source: deepseek-ai/DeepSeek-V3.1
    shape: {family: deepseek_v3, layers: 61, heads: 128, kv_heads: 128, hidden: 7168, intermediate: 18432, vocab: 129280, positions: 163840,
            size: 671026404352, experts: 256, quant: fp8, quant_method: fp8}
    needs: {min_sm: 90}  # for FP8 in blocks
  gpt-oss-20b:
    source: openai/gpt-oss-20b
    shape: {family: gpt_oss, layers: 24, heads: 64, kv_heads: 8, hidden: 2880, intermediate: 2880, vocab: 201088, positions: 131072,
            size: 20914757184, experts: 32, quant: mxfp4, quant_method: mxfp4}
  gemma-3-27b:
    source: google/gemma-3-27b-it
    shape: {family: gemma3, layers: 62, heads: 32, kv_heads: 16, hidden: 5376, intermediate: 21504, vocab: 262208, positions: 131072,
            size: 27009346304, images: true}
  nemotron-3-nano-30b-a3b:
    source: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
    shape: {family: nemotron_h, layers: 52, heads: 32, kv_heads: 2, hidden: 2688, intermediate: 1856, vocab: 131072, positions: 262144,
            size: 31577937344, experts: 128, recurrent: true}

  # The models of TensorRT-LLM's own tests, for the trtllm backend.
  tinyllama:
    source: TinyLlama/TinyLlama-1.1B-Chat-v1.0
    root_path: llama-models-v2/TinyLlama-1.1B-Chat-v1.0
    shape: {family: llama, layers: 22, heads: 32, kv_heads: 4, hidden: 2048, intermediate: 5632, vocab: 32000, positions: 2048}
    lora_targets: [q_proj, k_proj, v_proj]
  llama-7b:
    source: huggyllama/llama-7b
    root_path: llama-models/llama-7b-hf
    shape: {family: llama, layers: 32, heads: 32, kv_heads: 32, hidden: 4096, intermediate: 11008, vocab: 32000, positions: 2048}
    lora_targets: [q_proj, k_proj, v_proj]
  llama-2-7b:
    source: meta-llama/Llama-2-7b-hf
    root_path: llama-models-v2/llama-v2-7b-hf
    shape: {family: llama, layers: 32, heads: 32, kv_heads: 32, hidden: 4096, intermediate: 11008, vocab: 32000, positions: 4096}
    lora_targets: [q_proj, k_proj, v_proj]
  llama-2-13b:
    source: meta-llama/Llama-2-13b-hf
    root_path: llama-models-v2/llama-v2-13b-hf
    shape: {family: llama, layers: 40, heads: 40, kv_heads: 40, hidden: 5120, intermediate: 13824, vocab: 32000, positions: 4096}
    lora_targets: [q_proj, k_proj, v_proj]
  mixtral-8x7b:
    source: mistralai/Mixtral-8x7B-v0.1
    root_path: Mixtral-8x7B-v0.1
    shape: {family: mixtral, layers: 32, heads: 32, kv_heads: 8, hidden: 4096, intermediate: 14336, vocab: 32000, positions: 32768, experts: 8}
  phi-2:
    source: microsoft/phi-2
    root_path: phi-2
    shape: {family: phi, layers: 32, heads: 32, kv_heads: 32, hidden: 2560, intermediate: 10240, vocab: 51200, positions: 2048}
    lora_targets: [q_proj, k_proj, v_proj]
  phi-3-mini-4k: &phi-3-mini-4k
    source: microsoft/Phi-3-mini-4k-instruct
    root_path: Phi-3/Phi-3-mini-4k-instruct
    shape: {family: phi3, layers: 32, heads: 32, kv_heads: 32, hidden: 3072, intermediate: 8192, vocab: 32064, positions: 4096}
    lora_targets: [qkv_proj]
  phi-3-mini-4k-ru:
    <<: *phi-3-mini-4k
    # It comes with a tokenizer of its own, which must not replace the model's.
    adapters:
      - {source: sikoraaxd/Phi-3-mini-4k-instruct-ru-lora, root_path: lora/phi/Phi-3-mini-4k-instruct-ru-lora}
  phi-3-mini-128k:
    source: microsoft/Phi-3-mini-128k-instruct
    root_path: Phi-3/Phi-3-mini-128k-instruct
    shape: {family: phi3, layers: 32, heads: 32, kv_heads: 32, hidden: 3072, intermediate: 8192, vocab: 32064, positions: 131072}
    lora_targets: [qkv_proj]
  phi-3-small-8k:
    source: microsoft/Phi-3-small-8k-instruct
    root_path: Phi-3/Phi-3-small-8k-instruct
    shape: {family: phi3small, layers: 32, heads: 32, kv_heads: 8, hidden: 4096, intermediate: 14336, vocab: 100352, positions: 8192}
    lora_targets: [query_key_value]
    trust_remote_code: true
    reference_dtype: bfloat16  # its own code demands FlashAttention
    needs: {packages: [flash-attn, tiktoken, einops]}
  phi-3-small-128k:
    source: microsoft/Phi-3-small-128k-instruct
    root_path: Phi-3/Phi-3-small-128k-instruct
    shape: {family: phi3small, layers: 32, heads: 32, kv_heads: 8, hidden: 4096, intermediate: 14336, vocab: 100352, positions: 131072}
    lora_targets: [query_key_value]
    trust_remote_code: true
    reference_dtype: bfloat16  # its own code demands FlashAttention
    needs: {packages: [flash-attn, tiktoken, einops]}
  phi-3.5-mini:
    source: microsoft/Phi-3.5-mini-instruct
    root_path: Phi-3.5/Phi-3.5-mini-instruct
    shape: {family: phi3, layers: 32, heads: 32, kv_heads: 32, hidden: 3072, intermediate: 8192, vocab: 32064, positions: 131072}
    lora_targets: [qkv_proj]
  phi-3.5-moe:
    source: microsoft/Phi-3.5-MoE-instruct
    root_path: Phi-3.5/Phi-3.5-MoE-instruct
    shape: {family: phimoe, layers: 32, heads: 32, kv_heads: 8, hidden: 4096, intermediate: 6400, vocab: 32064, positions: 131072, experts: 16}
    lora_targets: [q_proj, k_proj, v_proj, w1, w2, w3]
  phi-4-mini:
    source: microsoft/Phi-4-mini-instruct
    root_path: Phi-4-mini-instruct
    shape: {family: phi3, layers: 32, heads: 24, kv_heads: 8, hidden: 3072, intermediate: 8192, vocab: 200064, positions: 131072}
    lora_targets: [qkv_proj]
  skywork-13b-base:
    source: Skywork/Skywork-13B-base
    root_path: Skywork-13B-base
    shape: {family: skywork, layers: 52, heads: 36, kv_heads: 36, hidden: 4608, intermediate: 12288, vocab: 65519}
    trust_remote_code: true
  skywork-13b-math:
    source: Skywork/Skywork-13B-Math
    root_path: Skywork-13B-Math
    shape: {family: skywork, layers: 52, heads: 36, kv_heads: 36, hidden: 4608, intermediate: 12288, vocab: 65519}
    trust_remote_code: true
  gpt2:
    source: openai-community/gpt2
    root_path: gpt2
    shape: {family: gpt2, layers: 12, heads: 12, kv_heads: 12, hidden: 768, intermediate: 3072, vocab: 50257, positions: 1024}
  gpt-j-6b:
    source: EleutherAI/gpt-j-6b
    root_path: gpt-j-6b
    shape: {family: gptj, layers: 28, heads: 16, kv_heads: 16, hidden: 4096, intermediate: 16384, vocab: 50400, positions: 2048}
  chatglm3-6b:
    source: THUDM/chatglm3-6b
    root_path: chatglm3-6b
    shape: {family: chatglm, layers: 28, heads: 32, kv_heads: 2, hidden: 4096, intermediate: 13696, vocab: 65024, positions: 8192}
    trust_remote_code: true
