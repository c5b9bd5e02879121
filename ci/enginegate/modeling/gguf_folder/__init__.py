"""Makes an ordinary model folder of a GGUF file's metadata. `artifacts.gguf_source` runs this, and keeps the result.

transformers can read such a file too, but passes over what it does not know, such as RoPE scaling or Qwen3's head size.
A server would then get the blame for the difference. So here each key and tensor is either applied or refused by name.
"""
