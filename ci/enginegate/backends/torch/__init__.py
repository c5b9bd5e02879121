"""The embedded backend: transformers, peft and torch.distributed, with ModelOpt as its quantizer."""
