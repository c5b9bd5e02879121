# The models that suites may name. docs/suites.md describes every key.
version: 1
models:
  smollm2-135m:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
    shape: {family: llama, layers: 30, heads: 9, kv_heads: 3, hidden: 576, intermediate: 1536, vocab: 49152}
    lora_targets: [q_proj, k_proj, v_proj, down_proj]
  pythia-14m:
    source: EleutherAI/pythia-14m
    revision: cf967c0a9a04383db6f7b1108d86b2962634b4ac
    shape: {family: gpt_neox, layers: 6, heads: 4, kv_heads: 4, hidden: 128, intermediate: 512, vocab: 50304}
  pythia-70m:
    source: EleutherAI/pythia-70m
    revision: a39f36b100fe8a5377810d56c3f4789b9c53ac42
    shape: {family: gpt_neox, layers: 6, heads: 8, kv_heads: 8, hidden: 512, intermediate: 2048, vocab: 50304}

  # Seeded and made on the spot, so they need no network.
  mini-llama: {miniature: llama}
  mini-phi: {miniature: phi, lora_targets: [q_proj, k_proj, v_proj]}
  mini-phi3: {miniature: phi3, lora_targets: [qkv_proj]}
  mini-phimoe: {miniature: phimoe, lora_targets: [q_proj, k_proj, v_proj]}
  mini-mixtral: {miniature: mixtral, lora_targets: [q_proj, k_proj, v_proj]}
  mini-gpt2: {miniature: gpt2}
  mini-gptj: {miniature: gptj}
  mini-glm: {miniature: glm}
