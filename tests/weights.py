"""Stands in for a model's weights, in tests that never load them."""

import json

_HEADER_BYTES = 100


def weights_holding(text):
    """The text of a whole safetensors file, whose one tensor holds `text`."""
    tensors = {"a": {"dtype": "U8", "shape": [len(text)], "data_offsets": [0, len(text)]}}
    return _HEADER_BYTES.to_bytes(8, "little").decode() + json.dumps(tensors).ljust(_HEADER_BYTES) + text
