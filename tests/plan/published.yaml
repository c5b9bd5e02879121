# The dimensions in the config.json of some published models. What a file leaves to its class is left out here too.
llama-3.1-8b:
  model_type: llama
  vocab_size: 128256
  num_key_value_heads: 8
  max_position_embeddings: 131072
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
llama-3.3-70b:
  model_type: llama
  vocab_size: 128256
  num_key_value_heads: 8
  max_position_embeddings: 131072
  hidden_size: 8192
  intermediate_size: 28672
  num_hidden_layers: 80
  num_attention_heads: 64
qwen3-8b:
  vocab_size: 151936
  head_dim: 128
  num_attention_heads: 32
  max_position_embeddings: 40960
  model_type: qwen3
  hidden_size: 4096
  intermediate_size: 12288
  num_hidden_layers: 36
  num_key_value_heads: 8
qwen3-30b-a3b:
  vocab_size: 151936
  head_dim: 128
  num_attention_heads: 32
  max_position_embeddings: 40960
  model_type: qwen3_moe
  hidden_size: 2048
  intermediate_size: 6144
  moe_intermediate_size: 768
  num_hidden_layers: 48
  num_key_value_heads: 4
  num_experts: 128
deepseek-v3.1:
  model_type: deepseek_v3
  hidden_size: 7168
  vocab_size: 129280
  num_hidden_layers: 61
  num_attention_heads: 128
  num_key_value_heads: 128
  max_position_embeddings: 163840
  q_lora_rank: 1536
  kv_lora_rank: 512
  qk_nope_head_dim: 128
  qk_rope_head_dim: 64
  v_head_dim: 128
  intermediate_size: 18432
  first_k_dense_replace: 3
  moe_intermediate_size: 2048
  n_routed_experts: 256
  n_shared_experts: 1
  quantization_config:
    quant_method: fp8
    weight_block_size:
    - 128
    - 128
gpt-oss-20b:
  model_type: gpt_oss
  hidden_size: 2880
  vocab_size: 201088
  num_hidden_layers: 24
  num_attention_heads: 64
  num_key_value_heads: 8
  head_dim: 64
  max_position_embeddings: 131072
  intermediate_size: 2880
  num_local_experts: 32
  quantization_config:
    quant_method: mxfp4
gemma-3-27b:
  model_type: gemma3
  text_config:
    model_type: gemma3_text
    hidden_size: 5376
    intermediate_size: 21504
    num_hidden_layers: 62
    num_attention_heads: 32
    num_key_value_heads: 16
    head_dim: 128
  vision_config:
    hidden_size: 1152
    intermediate_size: 4304
    num_hidden_layers: 27
nemotron-3-nano-30b-a3b:
  model_type: nemotron_h
  hidden_size: 2688
  vocab_size: 131072
  hybrid_override_pattern: MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME
  num_attention_heads: 32
  num_key_value_heads: 2
  head_dim: 128
  max_position_embeddings: 262144
  mamba_num_heads: 64
  mamba_head_dim: 64
  n_groups: 8
  ssm_state_size: 128
  intermediate_size: 1856
  moe_intermediate_size: 1856
  moe_shared_expert_intermediate_size: 3712
  n_routed_experts: 128
