version: 1
prompts: prompts.txt
smoke:
  - {model: small}
  - {model: small, dtype: float16, max_batch_size: 4}
