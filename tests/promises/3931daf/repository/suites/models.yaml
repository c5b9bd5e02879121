# yaml-language-server: $schema=models.schema.json
version: 1
models:
  model:
    source: /project/model
    shape: {family: llama, layers: 2, heads: 4, kv_heads: 2, hidden: 64, intermediate: 128, vocab: 256, positions: 4096}
    lora_targets: [q_proj, k_proj, v_proj]
